#include "passes/attention/views.h"

#include <algorithm>
#include <cmath>

#include "ops/primitives.h"
#include "ops/type_rules.h"
#include "passes/strided_products.h"

namespace backflow::attention {
namespace {

constexpr int kFurthestView = 12;

void scale_views(std::vector<View>& views, double factor) {
  for (View& view : views) view.scale *= factor;
  std::erase_if(views, [](const View& view) { return std::abs(std::log2(std::abs(view.scale))) > 12; });
}

// Where one of the pieces of a Split or a Concat lies in the whole.
std::optional<Layout> piece_of(const Types& types, const Node& node, const Layout& layout, Value piece) {
  const bool splits = node.is(kSplit);
  const Shape& whole = types[splits ? node.inputs[0] : node.output()].shape;
  const int axis = checked_axis(node.args().integer("axis"), whole.rank());
  int64_t start = 0;
  for (auto other = (splits ? node.outputs : node.inputs).begin(); *other != piece; ++other)
    start += types[*other].shape[axis];
  return layout.sliced(whole, axis, start, types[piece].shape[axis]);
}

std::vector<View> sources_within(const Types& types, Value value, int steps) {
  const Shape& shape = types[value].shape;
  const Node* node = value->node;
  std::vector<View> views;
  if (node == nullptr || steps == 0 || !types.is_static(*node)) {
    // It is its own source.
  } else if (const std::optional<Scaling> scaling = as_scaling(types, *node)) {
    views = sources_within(types, scaling->x, steps - 1);
    scale_views(views, scaling->factor);
  } else if ((node->is(kReshape) || node->is(kTranspose) || node->is(kBroadcast) || node->is(kSplit)) &&
             only_follows_first(types, *node)) {
    const Shape& before = types[node->inputs[0]].shape;
    views = sources_within(types, node->inputs[0], steps - 1);
    change_layouts(views, [&](const View& view) -> std::optional<Layout> {
      if (node->is(kTranspose)) return view.layout.transposed(before, order_of(*node, shape.rank()));
      if (node->is(kBroadcast)) return view.layout.broadcast(before, shape);
      return node->is(kSplit) ? piece_of(types, *node, view.layout, value) : view.layout;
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
  const Node* node = readers.of(value).size() == 1 ? readers.of(value)[0] : nullptr;
  const auto further = [&] { return destinations_within(types, readers, node->output(), steps - 1); };
  std::vector<View> views;
  if (node == nullptr || steps == 0 || !types.is_static(*node) || node->output()->block != value->block) {
    // It is its own destination.
  } else if (const std::optional<Scaling> scaling = as_scaling(types, *node)) {
    views = further();
    scale_views(views, scaling->factor);
  } else if (node->is(kConcat)) {
    views = further();
    std::erase_if(views, [](const View& view) { return view.is_summed || view.join != nullptr; });
    for (View& view : views) view.join = node;
    change_layouts(views, [&](const View& view) { return piece_of(types, *node, view.layout, value); });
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

Readers::Readers(const Graph& graph) : readers_(graph.value_count()), places_(graph.value_count()) {
  visit(graph.top());
}

void Readers::visit(const Block& block) {
  int place = 0;
  for (const Node* node : block.nodes) {
    if (!node->outputs.empty()) places_[node->output()->id] = place++;
    for (const Value input : node->inputs) readers_[input->id].push_back(node);
    for (const Block* region : node->regions) visit(*region);
  }
  for (const Value result : block.results) readers_[result->id].push_back(nullptr);
}

bool Readers::precedes(const Node& a, const Node& b) const {
  return a.output()->block == b.output()->block && places_[a.output()->id] < places_[b.output()->id];
}

bool only_follows_first(const Types& types, const Node& node) {
  return types.is_static(node) &&
         std::none_of(node.inputs.begin() + 1, node.inputs.end(), [&](Value input) { return types[input].partial; });
}

std::vector<View> sources_of(const Types& types, Value value) { return sources_within(types, value, kFurthestView); }

std::vector<View> destinations_of(const Types& types, const Readers& readers, Value value) {
  return destinations_within(types, readers, value, kFurthestView);
}

}  // namespace backflow::attention
