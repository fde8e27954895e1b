// Caffe2's smaller layers: dropout, PRelu, and rearranging the channels and pixels of images.
#include "ops/caffe2/images.h"
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/channels.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

void lower_dropout(Lowering& op) {
  const Value x = op.input(0);
  const double ratio = op.args.real("ratio", 0.5);
  if (!(ratio >= 0 && ratio < 1)) fail("the ratio must be at least 0 and below 1, not {}", ratio);
  if (op.args.integer("is_test") != 0) {
    op.set(x);
    if (op.has_output(1)) op.set(broadcast(constant(op.graph, Tensor::scalar(true)), shape_of(x)), 1);
    return;
  }
  const Value mask = emit(kDropoutMask, {op.random_key(), shape_of(x), scalar_like(x, ratio)});
  op.set(x * mask);
  if (op.has_output(1)) op.set(cast(mask, DType::kBool), 1);
}

void parametric_relu(Lowering& op) {
  const Order order(op.args);
  const Value x = op.input(0);
  const Value slopes = broadcast(as_vector(op.input(1)), dimension(x, order.channel_axis()));  // One may serve all.
  const Value below = x * order.per_channel(slopes, x);
  op.set(select(less(scalar_like(x, 0), x), x, below));
}

void shuffle_channels(Lowering& op) {
  const int64_t groups = op.args.integer("group", 1);
  if (groups < 1) fail("the group count must be positive, not {}", groups);
  const int64_t axis = Order(op.args).channel_axis();
  const Value places = regroup(count_to(dimension(op.input(0), axis)), {groups, -1});
  op.set(gather(op.input(0), as_vector(emit(kTranspose, {places})), axis));
}

Value pad_axis(const Lowering& op, Value x, int64_t axis, int64_t before, int64_t after) {
  const std::string_view mode = op.args.text("mode", "constant");
  const Value length = dimension(x, axis);
  const Value one = scalar_like(length, 1);
  const Value last = length - one;
  const Value stop = length + integers(op.graph, {after});
  const Value places = emit(kRange, {integers(op.graph, {-before}), stop, one});
  if (mode == "reflect") {
    const Value mirrored = emit(kAbs, {places});
    return gather(x, emit(kMin, {mirrored, last + last - mirrored}), axis);
  }
  const Value nearest = emit(kMin, {emit(kRelu, {places}), last});
  const Value extended = gather(x, nearest, axis);
  if (mode == "edge") return extended;
  if (mode != "constant") fail("the mode must be constant, reflect or edge, not {}", quote(mode));
  const Value inside = per_channel(equal(places, nearest), extended, axis);
  return select(inside, extended, scalar_like(x, op.args.real("value", 0)));
}

void pad_image(Lowering& op) {
  const std::array<int64_t, 4> pads = image_pads(op.args);
  const int64_t height = Order(op.args).height_axis();
  Value y = expect_rank(op.input(0), 4, "the input");
  for (int i = 0; i < 2; ++i) y = pad_axis(op, y, height + i, pads[i], pads[i + 2]);
  op.set(y);
}

// Sizes and places are worked out in float32, to round as Caffe2 does.
Value resize_axis(Value x, int64_t axis, Value scale) {
  const Value length = dimension(x, axis);
  const Value count = cast(cast(length, DType::kFloat32) * scale, DType::kInt64);
  const Value places = cast(cast(count_to(count), DType::kFloat32) / scale, DType::kInt64);
  return gather(x, emit(kMin, {places, length - scalar_like(length, 1)}), axis);
}

void resize_nearest(Lowering& op) {
  const int64_t height = Order(op.args).height_axis();
  Value y = expect_rank(op.input(0), 4, "the input");
  for (int i = 1; i >= 0; --i) {  // The width comes first, because copying whole rows is cheaper.
    const auto given = static_cast<float>(op.args.real(i == 0 ? "height_scale" : "width_scale", 1));
    if (!(given > 0)) fail("a scale must be positive, not {}", given);
    Value scale = constant(op.graph, Tensor::scalar(given));
    if (op.has_input(1)) {
      const Value scales = expect_shape(op.input(1), integers(op.graph, {2}), "the scales");
      scale = cast(gather(scales, integers(op.graph, {i}), 0), DType::kFloat32);
    }
    y = resize_axis(y, height + i, scale);
  }
  op.set(y);
}

}  // namespace

std::array<int64_t, 4> image_pads(Args args) {
  const std::vector<int64_t> pads = read_pads(args);
  if (pads.empty()) return {};
  if (pads.size() != 4) fail("it takes 4 pads, not {}", pads.size());
  return {pads[0], pads[1], pads[2], pads[3]};
}

OperatorTable layer_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Dropout",
       .doc = "x -> (y, [mask]): unless `is_test`, zeroes a random share `ratio` of x and scales the rest up.",
       .outputs = {1, 2},
       .arguments = "ratio is_test",
       .lower = lower_dropout,
       .is_random = [](Args args) { return !args.flag("is_test"); }},
      {.name = "PRelu",
       .doc = "(x, slopes): x, or slope * x below 0. There is one slope, or one for each channel.",
       .inputs = 2,
       .arguments = "order",
       .lower = parametric_relu},
      {.name = "ChannelShuffle",
       .doc = "Takes channels from each `group` in turn. `kernel` means nothing.",
       .arguments = "group order kernel",
       .lower = shuffle_channels},
      {.name = "PadImage",
       .doc = "Pads an image by the `mode` constant (with `value`), reflect or edge. `kernel` means nothing.",
       .arguments = "pad pad_t pad_l pad_b pad_r pads mode value order kernel",
       .lower = pad_image},
      {.name = "ResizeNearest",
       .doc = "(x, [height and width scales]): scales an image by repeating or dropping pixels.",
       .inputs = {1, 2},
       .arguments = "height_scale width_scale order",
       .lower = resize_nearest},
      {.name = "NCHW2NHWC", .doc = "Moves the channel axis to the end.", .primitive = &kChannelsLast},
      {.name = "NHWC2NCHW", .doc = "Moves the last axis to place 1.", .primitive = &kChannelsFirst},
  };
  return kTable;
}

}  // namespace backflow::caffe2
