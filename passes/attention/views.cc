#include "passes/attention/views.h"

#include <algorithm>
#include <cmath>

#include "ops/primitives.h"
#include "passes/attention/pieces.h"
#include "passes/strided_products.h"

namespace backflow::attention {
namespace {

constexpr int kFurthestView = 12;

void scale_views(std::vector<View>& views, double factor) {
  for (View& view : views) view.scale *= factor;
  std::erase_if(views, [](const View& view) { return std::abs(std::log2(std::abs(view.scale))) > 12; });
}

std::vector<View> sources_within(const Types& types, Value value, int steps) {
  const Shape& shape = types[value].shape;
  const Node* node = value->node;
  std::vector<View> views;
  if (node == nullptr || steps == 0 || !only_follows_first(types, *node)) {
    // It is its own source.
  } else if (const std::optional<Scaling> scaling = as_scaling(types, *node)) {
    views = sources_within(types, scaling->x, steps - 1);
    scale_views(views, scaling->factor);
  } else if (const std::optional<Piece> piece = piece_taken(types, value)) {
    views = sources_within(types, node->inputs[0], steps - 1);
    change_layouts(views, [&](const View& view) { return piece->within(view.layout); });
  } else if (node->is(kReshape) || node->is(kTranspose) || node->is(kBroadcast)) {
    const Shape& before = types[node->inputs[0]].shape;
    views = sources_within(types, node->inputs[0], steps - 1);
    change_layouts(views, [&](const View& view) -> std::optional<Layout> {
      if (node->is(kTranspose)) return view.layout.transposed(before, order_of(*node, shape.rank()));
      return node->is(kBroadcast) ? view.layout.broadcast(before, shape) : view.layout;
    });
  }
  views.push_back({value, Layout::dense(shape)});
  return views;
}

Shape inverse_of(const Shape& order) {
  Shape inverse = order;
  for (int axis = 0; axis < order.rank(); ++axis) inverse[static_cast<int>(order[axis])] = axis;
  return inverse;
}

std::vector<View> destinations_within(const Types& types, const Readers& readers, Value value, int steps) {
  const Shape& shape = types[value].shape;
  const Node* node = readers.only(value);
  const auto further = [&] { return destinations_within(types, readers, node->output(), steps - 1); };
  std::vector<View> views;
  if (node == nullptr || steps == 0 || !types.is_static(*node)) {
    // It is its own destination.
  } else if (const std::optional<Scaling> scaling = as_scaling(types, *node)) {
    views = further();
    scale_views(views, scaling->factor);
  } else if (const std::optional<Join> join = join_of(types, readers, value)) {
    views = destinations_within(types, readers, join->whole, steps - 1);
    std::erase_if(views, [](const View& view) { return view.is_summed || view.pieces > 1; });
    for (View& view : views) view.pieces = join->pieces;
    change_layouts(views, [&](const View& view) { return join->piece.within(view.layout); });
  } else if ((node->is(kReshape) || node->is(kTranspose) || node->is(kSumTo)) && only_follows_first(types, *node)) {
    const Shape& after = types[node->output()].shape;
    views = further();
    for (View& view : views) view.is_summed |= node->is(kSumTo);
    change_layouts(views, [&](const View& view) -> std::optional<Layout> {
      if (node->is(kTranspose)) return view.layout.transposed(after, inverse_of(order_of(*node, shape.rank())));
      if (node->is(kReshape)) return view.layout;
      return after.rank() <= shape.rank() ? view.layout.broadcast(after, shape) : std::nullopt;
    });
  }
  views.push_back({value, Layout::dense(shape)});
  return views;
}

}  // namespace

bool only_follows_first(const Types& types, const Node& node) {
  return types.is_static(node) &&
         std::none_of(node.inputs.begin() + 1, node.inputs.end(), [&](Value input) { return types[input].partial; });
}

std::vector<View> sources_of(const Types& types, Value value) { return sources_within(types, value, kFurthestView); }

std::vector<View> destinations_of(const Types& types, const Readers& readers, Value value) {
  return destinations_within(types, readers, value, kFurthestView);
}

}  // namespace backflow::attention
