// ONNX's operators that measure, reshape, cut, join and pad.
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

void shape(Lowering& op) {
  const Value x = op.input(0);
  const bool is_whole = op.args.all().empty();
  op.set(is_whole ? shape_of(x) : dimensions(x, op.args.integer("start", 0), op.args.integer("end", kToEnd)));
}

void reshape_to(Lowering& op) {
  const Value dims = required_list(op, 1, "shape", 5);
  op.set(emit(kReshape, {op.input(0), dims}, {{"copy_zeros", !op.args.flag("allowzero")}}));
}

void squeeze(Lowering& op) {
  const bool has_axes = is_input(op, 1, "axes", 13) || !op.args.integers("axes").empty();
  op.set(has_axes ? emit(kSqueeze, {op.input(0), integer_list(op, 1, "axes", 13)}) : emit(kSqueeze, {op.input(0)}));
}

void permute(Lowering& op) {
  const std::span<const int64_t> order = op.args.integers("perm");
  op.set(transpose(op.input(0), {order.begin(), order.end()}));
}

void concat(Lowering& op) {
  op.set(join(op.inputs(), opset(op) < 4 ? op.args.integer("axis", 1) : op.args.integer("axis")));
}

// Equal parts, as large as they must be for that many to do. The last take what is left.
Value uneven_sizes(Value length, int64_t count) {
  const Value parts = number(length.graph(), count);
  const Value chunk = plus(length, count - 1) / parts;
  const Value left = length - chunk * count_to(parts);
  return clamp(left, number(length.graph(), 0), chunk);
}

void split(Lowering& op) {
  const int64_t axis = op.args.integer("axis", 0);
  const auto count = static_cast<int64_t>(op.output_count());
  Value sizes = integer_list(op, 1, "split", 13);
  if (op.args.has("num_outputs")) {
    if (sizes) fail("it takes sizes or \"num_outputs\", but not both");
    if (op.args.integer("num_outputs") != count) fail("\"num_outputs\" must be {}, the number of its outputs", count);
    sizes = uneven_sizes(extent(op.input(0), axis), count);
  }
  std::vector<Value> inputs{op.input(0)};
  if (sizes) inputs.push_back(sizes);
  const Node& node = op.graph.add(kSplit, inputs, {{"axis", axis}}, count);
  for (int64_t i = 0; i < count; ++i) op.set(node.outputs[i], i);
}

void slice(Lowering& op) {
  std::vector<Value> inputs{op.input(0), required_list(op, 1, "starts", 10), required_list(op, 2, "ends", 10)};
  const Value axes = integer_list(op, 3, "axes", 10);
  const bool has_steps = is_input(op, 4, "steps", 10);
  if (axes || has_steps) inputs.push_back(axes ? axes : count_to(shape_of(inputs[1])));
  if (has_steps) inputs.push_back(op.input(4));
  op.set(emit(kSlice, inputs));
}

// Pads for all axes of x, from those for some.
Value pads_of_all_axes(Value x, Value pads, Value axes) {
  const Value two = integers(x.graph(), {2});
  const Value checked = expect_shape(pads, times(shape_of(axes), 2), "the pads");
  const Value pairs = reshape(checked, join({two, shape_of(axes)}));
  return as_vector(emit(kScatterAdd, {pairs, axes, join({two, rank_of(x)})}, {{"axis", 1}, {"wrap", 1}}));
}

void pad_tensor(Lowering& op) {
  const Value x = op.input(0);
  choice(op.args, "mode", {"constant", "edge", "reflect", "wrap"});
  Value pads = required_list(op, 1, "pads", 11);
  if (op.has_input(3)) pads = pads_of_all_axes(x, pads, op.input(3));
  const Value filler = is_input(op, 2, "value", 11) ? as_scalar(op.input(2)) : scalar_like(x, op.args.real("value", 0));
  op.set(pad(x, pads, filler, op.args.text("mode", "constant")));
}

// Division rounds towards zero, so the odd element is added, or cut, at the end.
void center_crop_pad(Lowering& op) {
  const Value x = op.input(0);
  const Value axes = op.args.has("axes") ? integers(op.graph, op.args.integers("axes")) : count_to(rank_of(x));
  const Value wanted = expect_shape(cast(op.input(1), DType::kInt64), shape_of(axes), "the shape");
  const Value growth = wanted - emit(kGather, {shape_of(x), axes}, {{"wrap", 1}});
  const Value before = growth / number(op.graph, 2);
  const Value pads = pads_of_all_axes(x, join({before, growth - before}), axes);
  op.set(pad(x, pads, scalar_like(x, 0)));
}

// Unlike a broadcast between reshapes, padding takes tensors of any rank.
void tile(Lowering& op) {
  const Value x = op.input(0);
  const Value repeats = expect_shape(op.input(1), rank_of(x), "the repeats");
  const Value added = shape_of(x) * plus(repeats, -1);
  const Value pads = join({times(added, 0), added});
  op.set(pad(x, pads, scalar_like(x, 0), "wrap"));
}

// The dimensions of an image, and of the blocks that move between its channels and its plane.
struct Blocks {
  explicit Blocks(const Lowering& op)
      : image(expect_rank(op.input(0), 4, "the input")),
        side(integers(op.graph, {op.args.integer("blocksize")})),
        batch(extent(image, 0)),
        channels(extent(image, 1)),
        height(extent(image, 2)),
        width(extent(image, 3)) {
    const int64_t size = op.args.integer("blocksize");
    if (size < 1 || size > 1 << 30) fail("the block size cannot be {}", size);
  }

  Value image, side, batch, channels, height, width;
};

void depth_to_space(Lowering& op) {
  const auto [x, side, n, c, h, w] = Blocks(op);
  const Value depth = c / (side * side);
  const Value blocks = choice(op.args, "mode", {"DCR", "CRD"}) == 0
                           ? transpose(reshape(x, join({n, side, side, depth, h, w})), {0, 3, 4, 1, 5, 2})
                           : transpose(reshape(x, join({n, depth, side, side, h, w})), {0, 1, 4, 2, 5, 3});
  op.set(reshape(blocks, join({n, depth, h * side, w * side})));
}

void space_to_depth(Lowering& op) {
  const auto [x, side, n, c, h, w] = Blocks(op);
  const Value rows = h / side;
  const Value columns = w / side;
  const Value blocks = transpose(reshape(x, join({n, c, rows, side, columns, side})), {0, 3, 5, 1, 2, 4});
  op.set(reshape(blocks, join({n, c * side * side, rows, columns})));
}

void triangle(Lowering& op) {
  const Value x = op.input(0);
  const Value rows = unsqueeze(count_to(extent(x, -2)), 1);
  const Value diagonals = count_to(extent(x, -1)) - rows;
  const Value k = op.has_input(1) ? as_scalar(op.input(1)) : number(op.graph, 0);
  const Value is_kept = op.args.flag("upper", true) ? less_equal(k, diagonals) : less_equal(diagonals, k);
  op.set(select(is_kept, x, scalar_like(x, 0)));
}

}  // namespace

OperatorTable layout_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Shape", .doc = "The dimensions from `start` up to `end`.", .arguments = "start end", .lower = shape},
      {.name = "Size",
       .doc = "The number of elements.",
       .lower = [](Lowering& op) { op.set(emit(kReduceProd, {shape_of(op.input(0))})); }},
      {.name = "Reshape",
       .doc = "(x, shape). One dimension may be -1. Without `allowzero`, 0 stands for x's dimension at that place.",
       .inputs = {1, 2},
       .arguments = "allowzero shape",
       .lower = reshape_to},
      {.name = "Flatten",
       .doc = "A matrix: the axes before `axis` by the others.",
       .arguments = "axis",
       .lower = [](Lowering& op) { op.set(flatten(op.input(0), op.args.integer("axis", 1))); }},
      {.name = "Squeeze",
       .doc = "(x, [axes]): drops axes of one element; all of them if none is given.",
       .inputs = {1, 2},
       .arguments = "axes",
       .lower = squeeze},
      {.name = "Unsqueeze",
       .doc = "(x, axes): adds axes of one element, at these places of the result.",
       .inputs = {1, 2},
       .arguments = "axes",
       .lower = [](Lowering& op) { op.set(emit(kUnsqueeze, {op.input(0), required_list(op, 1, "axes", 13)})); }},
      {.name = "Expand", .doc = "(x, shape): x, broadcast with that shape.", .inputs = 2, .primitive = &kBroadcast},
      {.name = "Transpose",
       .doc = "Puts the axes in the order `perm`, or else reverses them.",
       .arguments = "perm",
       .lower = permute},
      {.name = "Concat",
       .doc = "Joins its inputs along `axis`.",
       .inputs = {1, kMany},
       .arguments = "axis",
       .lower = concat},
      {.name = "Split",
       .doc = "(x, [sizes]): cuts x along `axis`, into equal parts if no sizes are given.",
       .inputs = {1, 2},
       .outputs = {1, kMany},
       .arguments = "axis num_outputs split",
       .lower = split},
      {.name = "Slice",
       .doc = "(x, starts, ends, [axes, [steps]]). Negative bounds count from the end, and all are clamped.",
       .inputs = {1, 5},
       .arguments = "starts ends axes",
       .lower = slice},
      {.name = "Pad",
       .doc = "(x, pads, [value, [axes]]). The `mode` is constant, edge, reflect or wrap. Negative pads cut first.",
       .inputs = {1, 4},
       .arguments = "mode pads value",
       .lower = pad_tensor},
      {.name = "CenterCropPad",
       .doc = "(x, shape): cuts or adds zeros on both sides of the `axes`, to reach that shape.",
       .inputs = 2,
       .arguments = "axes",
       .lower = center_crop_pad},
      {.name = "Tile", .doc = "(x, repeats): x, repeated along each axis.", .inputs = 2, .lower = tile},
      {.name = "DepthToSpace",
       .doc = "Moves an image's channels into square blocks of its plane.",
       .arguments = "blocksize mode",
       .lower = depth_to_space},
      {.name = "SpaceToDepth",
       .doc = "Moves square blocks of an image's plane into its channels.",
       .arguments = "blocksize",
       .lower = space_to_depth},
      {.name = "Trilu",
       .doc = "(x, [k]): the `upper` or lower triangle of each matrix, from the diagonal k on.",
       .inputs = {1, 2},
       .arguments = "upper",
       .lower = triangle},
  };
  return kTable;
}

}  // namespace backflow::onnx
