// Rules for primitives that measure, rearrange, cut and index.
#include <algorithm>

#include "onnx/export/prepare.h"
#include "onnx/export/rules.h"
#include "ops/channels.h"
#include "ops/searching.h"
#include "ops/settings.h"
#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

void literal(Translation& node) { node.set(node.build.constant(*node.output().value)); }

// ONNX cannot solve for -1 beside a dimension of 0, and does not know `unless_empty`.
Wire settled_dimensions(const Translation& node, ReshapeSettings settings) {
  const Wire x = node.input(0);
  Wire dims = node.list(1);
  const int rank = node.output().shape.rank();
  const Wire total = size_of(x);
  if (settings.copy_zeros) {
    const Wire own = concat({dimensions(x, 0, rank), node.build.integers(List(std::max(rank - node.rank(0), 0)))});
    const Wire is_zero = equal(dims, 0);
    dims = where(settings.unless_empty ? both(is_zero, is_positive(total)) : is_zero, own, dims);
  }
  const Wire given = op("Abs", {reduce("ReduceProd", dims, {0})});
  return where(equal(dims, -1), total / at_least(given, 1), dims);
}

void change_shape(Translation& node) {
  const Wire x = node.input(0);
  const Shape& result = node.output().shape;
  const List known(result.begin(), result.end());
  if (std::ranges::count(known, kUnknownDim) <= (std::ranges::count(known, 0) == 0 ? 1 : 0)) {
    return node.set(reshape(x, known));
  }
  const auto settings = ReshapeSettings::of(node.args);
  const Tensor* dims = node.value(1);
  const bool is_awkward = dims != nullptr && std::ranges::count(dims->to_vector<int64_t>(), -1) > 0;
  if (is_awkward || settings.unless_empty) return node.set(reshape(x, settled_dimensions(node, settings)));
  node.set(op("Reshape", {x, node.list(1)}, {{"allowzero", !settings.copy_zeros}}));
}

void to_matrix(Translation& node) {
  node.set(flatten(node.input(0), node.rank(0), FlattenSettings::of(node.args).axis));
}

void drop_axes(Translation& node) {
  const Shape& result = node.output().shape;
  if (result.rank() == node.rank(0)) return node.set(node.input(0));
  node.set(op("Squeeze", {node.input(0), node.input_count() == 1 ? Wire() : node.list(1)}));
}

void add_axes(Translation& node) {
  const bool adds_none = node.output().shape.rank() == node.rank(0);
  node.set(adds_none ? node.input(0) : op("Unsqueeze", {node.input(0), node.list(1)}));
}

// Gives the input the output's rank, by adding or dropping last axes of one element.
void line_up(Translation& node) {
  const int given = node.rank(0);
  const int wanted = node.output().shape.rank();
  const Wire x = node.input(0);
  node.set(wanted >= given ? unsqueeze(x, axes_between(given, wanted))
                           : op("Squeeze", {x, node.build.integers(axes_between(wanted, given))}));
}

void permute(Translation& node) {
  List order;
  for (const int64_t axis : node.args.integers("axes")) order.push_back(checked_axis(axis, node.rank(0)));
  if (order.empty()) std::ranges::reverse(order = axes_between(0, node.rank(0)));
  node.set(transpose(node.input(0), order));
}

void move_channels(Translation& node) {
  List order = axes_between(0, node.rank(0));
  std::rotate(order.begin() + 1, node.node.is(kChannelsFirst) ? order.end() - 1 : order.begin() + 2, order.end());
  node.set(transpose(node.input(0), order));
}

// ONNX Runtime adds a step of floats again and again, and so piles up rounding errors.
void arithmetic_run(Translation& node) {
  const Wire start = node.single(0);
  const Wire step = node.single(2);
  if (!is_float(start->dtype)) return node.set(op("Range", {start, node.single(1), step}));
  const auto wide = [](Wire x) { return cast(x, DType::kFloat64); };
  const Wire count = as_int64(op("Ceil", {(wide(node.single(1)) - wide(start)) / wide(step)}));
  node.set(cast(wide(start) + wide(count_to(count)) * wide(step), start->dtype));
}

void cut_apart(Translation& node) {
  const Wire x = node.input(0);
  const int axis = node.axis(node.rank(0));
  const auto count = static_cast<int64_t>(node.output_count());
  const int64_t each = node.output().shape[axis];
  const Wire sizes = node.input_count() == 2 ? node.list(1)
                     : each != kUnknownDim   ? node.build.integers(List(count, each))
                                             : dimensions(x, axis, axis + 1) / node.build.integers(List(count, count));
  node.outputs = split(x, sizes, count, axis);
}

void extents(Translation& node) {
  Wires parts;
  parts.reserve(node.input_count());
  for (size_t i = 0; i < node.input_count(); ++i) {
    parts.push_back(gather(node.list(i), node.build.integers({node.args.integer("axis")})));
  }
  node.set(concat(parts));
}

// The bounds are the inputs from `first` on.
Wire box_of(const Translation& node, Wire x, size_t first) {
  if (node.shape(first) == Shape{0}) return x;
  Wires inputs{x};
  for (size_t i = first; i < node.input_count(); ++i) inputs.push_back(node.list(i));
  return op("Slice", inputs);
}

// Slicing a tensor of offsets tells where each element belongs.
void unslice(Translation& node) {
  const Wire shape = node.list(1);
  const Wire offsets = count_to(reduce("ReduceProd", shape, {0}));
  const Wire places = as_vector(box_of(node, reshape(offsets, shape), 2));
  const Wire zeros = filled(node.dtype(0), shape_of(offsets));
  node.set(reshape(scatter(zeros, places, as_vector(node.input(0)), 0, "none"), shape));
}

Wire indices_of(const Translation& node) {
  return node.dtype(1) == DType::kInt32 ? node.input(1) : as_int64(node.input(1));
}

int indexed_axis(const Translation& node) { return checked_axis(IndexSettings::of(node.args).axis, node.rank(0)); }

void read_slices(Translation& node) { node.set(gather(node.input(0), indices_of(node), indexed_axis(node))); }

void add_slices(Translation& node) {
  const int rank = node.output().shape.rank();
  node.set(scatter_slices(node.input(0), node.input(1), node.list(2), rank,
                          checked_axis(IndexSettings::of(node.args).axis, rank)));
}

void read_elements(Translation& node) {
  node.set(op("GatherElements", {node.input(0), indices_of(node)}, {{"axis", indexed_axis(node)}}));
}

void add_elements(Translation& node) {
  node.set(scatter(filled(node.dtype(0), node.list(2)), node.input(1), node.input(0), indexed_axis(node)));
}

void top_places(Translation& node) {
  const Wire x = is_float(node.dtype(0)) || node.dtype(0) == DType::kUint64 ? node.input(0) : as_int64(node.input(0));
  const auto [axis, smallest] = TopSettings::of(node.args);
  const Arguments order{{"axis", checked_axis(axis, node.rank(0))}, {"largest", !smallest}};
  node.set(node.build.add("TopK", {x, node.list(1)}, order, {x->dtype, DType::kInt64})[1]);
}

constexpr RuleRow kLayoutRules[]{
    {kConstant, literal},
    {kScalarLike, literal},
    {kReshape, change_shape},
    {kFlatten, to_matrix},
    {kSqueeze, drop_axes},
    {kUnsqueeze, add_axes},
    {kAlignByRank, line_up},
    {kPerChannel, line_up},
    {kBroadcast, [](Translation& node) { node.set(expand(node.input(0), node.list(1))); }},
    {kTranspose, permute},
    {kChannelsFirst, move_channels},
    {kChannelsLast, move_channels},
    {kRange, arithmetic_run},
    {kConcat, [](Translation& node) { node.set(concat(node.inputs(), node.axis(node.rank(0)))); }},
    {kSplit, cut_apart},
    {kExtents, extents},
    {kSlice, [](Translation& node) { node.set(box_of(node, node.input(0), 1)); }},
    {kUnslice, unslice},
    {kGather, read_slices},
    {kScatterAdd, add_slices},
    {kGatherElements, read_elements},
    {kScatterAddElements, add_elements},
    {kTopPlaces, top_places},
    {kTruePlaces, [](Translation& node) { node.set(as_vector(op("NonZero", {as_vector(node.input(0))}))); }},
};

}  // namespace

RuleTable layout_rules() { return kLayoutRules; }

}  // namespace backflow::onnx_export
