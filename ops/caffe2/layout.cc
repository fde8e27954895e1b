// Caffe2's operators that measure, reshape, join and cut tensors.
#include <algorithm>

#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

void measure(Lowering& op) {
  const Value shape = shape_of(op.input(0));
  const auto axes = op.args.integers("axes");
  op.set(axes.empty() ? shape : emit(kGather, {shape, integers(op.graph, axes)}));
}

void reshape_to(Lowering& op) {
  if (op.has_input(1) == op.args.has("shape")) fail(R"(it takes either a second input or the argument "shape")");
  const Value shape = op.has_input(1) ? op.input(1) : integers(op.graph, op.args.integers("shape"));
  op.set(emit(kReshape, {op.input(0), shape}, {{"copy_zeros", 1}, {"unless_empty", 1}}));
  if (!op.has_output(1)) return;
  const Value old_shape = shape_of(op.input(0));
  op.set(op.has_input(1) ? cast_like(old_shape, shape) : old_shape, 1);
}

Value distinct_dims(const Lowering& op) {
  const auto given = op.args.integers("dims");
  if (given.empty()) fail(R"(the argument "dims" is missing)");
  return distinct_axes(op.graph, given);
}

void transpose(Lowering& op) {
  const auto axes = op.args.integers("axes");
  op.set(emit(kTranspose, {op.input(0)}, {{"axes", std::vector<int64_t>(axes.begin(), axes.end())}}));
}

// In Caffe2, -1 and 0 keep a dimension, as 1 does.
void expand(Lowering& op) {
  const Value shape = op.input(1);
  op.set(broadcast(op.input(0), emit(kMax, {shape, scalar_like(shape, 1)})));
}

int64_t joining_axis(Args args) {
  if (args.has("axis") && args.has("order")) fail(R"(it takes "axis" or "order", not both)");
  return args.integer("axis", storage_order(args) == "NHWC" ? 3 : 1);
}

// Caffe2 reads `add_axis` only beside `axis`.
bool adds_axis(Args args) { return args.flag("add_axis") && args.has("axis"); }

void concat(Lowering& op) {
  const int64_t axis = joining_axis(op.args);
  std::vector<Value> parts(op.inputs().begin(), op.inputs().end());
  if (adds_axis(op.args)) {
    for (Value& part : parts) part = unsqueeze(part, axis);
  }
  op.set(join(parts, axis));
  if (!op.has_output(1)) return;
  for (Value& part : parts) part = shape_of(part);
  op.set(cast(emit(kExtents, parts, {{"axis", axis}}), DType::kInt32), 1);
}

void split(Lowering& op) {
  const int64_t axis = joining_axis(op.args);
  const auto sizes = op.args.integers("split");
  if (op.has_input(1) && !sizes.empty()) fail(R"(it takes a second input or the argument "split", not both)");
  std::vector<Value> inputs(op.inputs().begin(), op.inputs().end());
  if (!sizes.empty()) inputs.push_back(integers(op.graph, sizes));
  const Node& parts = op.graph.add(kSplit, inputs, {{"axis", axis}}, op.output_count());
  for (size_t i = 0; i < op.output_count(); ++i) {
    const Value part = parts.outputs[i];
    op.set(adds_axis(op.args) ? emit(kSqueeze, {part, integers(op.graph, {axis})}) : part, i);
  }
}

// In Caffe2 a negative bound counts from one past the end, so that -1 is the end itself.
void slice(Lowering& op) {
  const Value x = op.input(0);
  if (op.input_count() == 2) fail("it takes 1 or 3 inputs, but has 2");
  const auto bounds = [&](size_t input, const char* name) {
    if (op.has_input(1) == op.args.has(name)) fail("it takes either three inputs or the argument {}", quote(name));
    return op.has_input(1) ? cast(op.input(input), DType::kInt64) : integers(op.graph, op.args.integers(name));
  };
  const Value starts = bounds(1, "starts");
  const Value ends = expect_shape(bounds(2, "ends"), shape_of(starts), "the ends");
  // Such bounds mean the same whatever the shape, so a pass can read them.
  const auto is_plain = [](int64_t start, int64_t end) { return 0 <= start && start <= end; };
  if (!op.has_input(1) && std::ranges::equal(op.args.integers("starts"), op.args.integers("ends"), is_plain)) {
    return op.set(emit(kSlice, {x, starts, ends}));
  }
  const Value lengths = emit(kSlice, {shape_of(x), integers(op.graph, {0}), shape_of(starts)});
  const Value zero = scalar_like(starts, 0);
  const Value past_end = lengths + scalar_like(starts, 1);
  const auto from_front = [&](Value bound) {
    const Value negative = less(bound, zero);
    return emit(kMin, {select(negative, bound + past_end, bound), lengths});
  };
  const Value first = from_front(starts);
  const Value last = from_front(ends);
  const Value from_zero = emit(kLessEqual, {zero, first});
  const Value ordered = emit(kAnd, {from_zero, emit(kLessEqual, {first, last})});
  const Value valid = emit(kOr, {ordered, equal(lengths, zero)});
  op.set(emit(kSlice, {x, require(first, valid, "a start lies before its axis, or after its end"), last}));
}

// The axis may be an input, so the shapes are found by comparing each axis with it.
void tile(Lowering& op) {
  const Value x = op.input(0);
  const auto setting = [&](size_t input, const char* name) {
    return op.has_input(input) ? as_count(op.input(input)) : integers(op.graph, {op.args.integer(name)});
  };
  const Value tiles = setting(1, "tiles");
  const Value shape = shape_of(x);
  const Value axes = count_to(shape_of(shape));
  const Value axis = emit(kGather, {axes, setting(2, "axis")}, {{"wrap", 1}});
  const Value one = integers(op.graph, {1});
  const Value before = less(axes, axis);
  const Value outer = emit(kReduceProd, {select(before, shape, one)}, {{"keep_dims", 1}});
  const Value inner = emit(kReduceProd, {select(before, one, shape)}, {{"keep_dims", 1}});
  const Value single = reshape(x, join({outer, one, inner}));
  const Value repeated =
      broadcast(single, join({outer, require(tiles, less(-one, tiles), "the number of tiles is negative"), inner}));
  op.set(reshape(repeated, select(equal(axes, axis), shape * tiles, shape)));
}

}  // namespace

OperatorTable layout_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Shape", .doc = "The dimensions, or those at `axes`, as int64.", .arguments = "axes", .lower = measure},
      {.name = "Size",
       .doc = "The number of elements, as an int64 scalar.",
       .lower = [](Lowering& op) { op.set(emit(kReduceProd, {shape_of(op.input(0))})); }},
      {.name = "Reshape",
       .doc = "(x, [shape]) -> (y, [old shape]). In the shape, 0 keeps a dimension, and one may be -1.",
       .inputs = {1, 2},
       .outputs = {1, 2},
       .arguments = "shape",
       .lower = reshape_to},
      {.name = "ResizeLike",
       .doc = "(x, like): x in the shape of `like`.",
       .inputs = 2,
       .lower = [](Lowering& op) { op.set(reshape(op.input(0), shape_of(op.input(1)))); }},
      {.name = "Flatten",
       .doc = "A matrix: the axes before `axis` by the others.",
       .arguments = "axis",
       .lower = [](Lowering& op) { op.set(flatten(op.input(0), op.args.integer("axis", 1))); }},
      {.name = "FlattenToVec", .doc = "A vector.", .lower = [](Lowering& op) { op.set(as_vector(op.input(0))); }},
      {.name = "ExpandDims",
       .doc = "Adds axes of one element, at the places `dims` of the result.",
       .arguments = "dims",
       .lower = [](Lowering& op) { op.set(emit(kUnsqueeze, {op.input(0), distinct_dims(op)})); }},
      {.name = "Squeeze",
       .doc = "Drops the axes `dims`, which have one element each.",
       .arguments = "dims",
       .lower = [](Lowering& op) { op.set(emit(kSqueeze, {op.input(0), distinct_dims(op)})); }},
      {.name = "Transpose",
       .doc = "Puts the axes in the order `axes`, or else reverses them.",
       .arguments = "axes",
       .lower = transpose},
      {.name = "Expand", .doc = "(x, shape): x, broadcast against that shape.", .inputs = 2, .lower = expand},
      {.name = "Concat",
       .doc = "(parts...) -> (whole, [sizes]): joins along `axis`, or the channels of `order`. `add_axis` stacks.",
       .inputs = {1, kMany},
       .outputs = {1, 2},
       .arguments = "axis order add_axis",
       .lower = concat},
      {.name = "Split",
       .doc = "(x, [sizes]) -> (parts...): undoes Concat. Without sizes or `split`, the parts are equal.",
       .inputs = {1, 2},
       .outputs = {1, kMany},
       .arguments = "axis order add_axis split",
       .lower = split},
      {.name = "Slice",
       .doc = "(x, [starts, ends]): a box of x. The bound -1 is the end of an axis, and -2 is one before it.",
       .inputs = {1, 3},
       .arguments = "starts ends",
       .lower = slice},
      {.name = "Tile",
       .doc = "(x, [tiles, [axis]]): `tiles` copies of x, joined along `axis`.",
       .inputs = {1, 3},
       .arguments = "tiles axis",
       .lower = tile},
  };
  return kTable;
}

}  // namespace backflow::caffe2
