#include "passes/nhwc/layout.h"

#include <algorithm>

#include "ops/channels.h"
#include "ops/type_rules.h"
#include "passes/strided_products.h"

namespace backflow {
namespace {

// Input 0 of the node that makes `value`, if that applies `primitive` with a shape that is sure to be there.
Value source_of_shaped(Rewriter& edit, Value value, const Primitive& primitive) {
  const Node* node = value.made_by(primitive);
  return node != nullptr && edit.types.is_static(*node) && !edit.type(node->inputs[1]).partial ? node->inputs[0]
                                                                                               : Value();
}

}  // namespace

Shape moved_shape(const Shape& shape) { return Shape{shape[0]} + sub_shape(shape, 2, shape.rank()) + Shape{shape[1]}; }

Shape with_rank(Shape shape, int rank) {
  while (shape.rank() < rank) shape = Shape{1} + shape;
  return shape;
}

Value reshaped_anew(Rewriter& edit, Value x, const Shape& shape) {
  if (edit.type(x).shape == shape) return x;
  const Value source = source_of_shaped(edit, x, kReshape);
  return edit.reshaped(source ? source : x, shape);
}

bool is_row_of(const Shape& term, const Shape& shape) {
  const int64_t width = shape[shape.rank() - 1];
  return term.rank() > 0 && term.rank() <= shape.rank() && term.size() == width && term[term.rank() - 1] == width;
}

Shape permutation_of(Rewriter& edit, Value value) {
  const int rank = edit.type(value).shape.rank();
  const Node* node = value->node;
  Shape axes;
  if (node == nullptr || !(node->is(kChannelsFirst) || node->is(kTranspose)) || !edit.types.is_static(*node))
    return axes;
  if (node->is(kTranspose)) return order_of(*node, rank);
  for (int i = 0; i < rank; ++i) axes.push_back(moved_axis(i, rank));
  return axes;
}

Value permuted(Value x, const Shape& axes) {
  return std::ranges::is_sorted(axes) ? x : emit(kTranspose, {x}, {{"axes", std::vector(axes.begin(), axes.end())}});
}

Value channels_last(Rewriter& edit, Value x) {
  const Shape shape = edit.type(x).shape, moved = moved_shape(shape);
  if (const Shape axes = permutation_of(edit, x); axes.rank() > 0)
    return permuted(x->node->inputs[0], moved_shape(axes));
  if (shape[1] == 1 || product(shape, 2, shape.rank()) == 1) return reshaped_anew(edit, x, moved);
  if (const Value small = source_of_shaped(edit, x, kBroadcast)) {
    return broadcast(operand_channels_last(edit, small, shape.rank()),
                     integers(edit.graph, std::span(moved.begin(), moved.end())));
  }
  return emit(kChannelsLast, {x});
}

Value operand_channels_last(Rewriter& edit, Value x, int rank) {
  const Shape shape = with_rank(edit.type(x).shape, rank);
  if (shape.size() == 1) return x;
  Shape moved = moved_shape(shape);
  while (moved[0] == 1) moved = sub_shape(moved, 1, moved.rank());
  return reshaped_anew(edit, channels_last(edit, reshaped_anew(edit, x, shape)), moved);
}

}  // namespace backflow
