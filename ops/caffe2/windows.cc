// Caffe2's convolutions and pools.
#include "ops/caffe2/images.h"
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/channels.h"
#include "ops/window.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

using List = std::vector<int64_t>;

enum LegacyPad : int64_t { kExplicit, kValid, kSame, kCaffePooling };

// `stride` for two axes, `stride_h` with `stride_w`, or `strides`. Caffe2 would ignore part of a mixture.
List read_list(Args args, const std::string& name, int64_t least, std::string_view sides = "hw") {
  List list;
  for (const char side : sides) {
    if (const std::string part = name + '_' + side; args.has(part)) list.push_back(args.integer(part));
  }
  if (!list.empty() && list.size() != sides.size()) {
    fail("it needs all {} of {}_{} and its kin, or none", sides.size(), name, sides[0]);
  }
  const std::span<const int64_t> plural = args.integers(name + 's');
  if (int{!list.empty()} + int{!plural.empty()} + int{args.has(name)} > 1) fail("{} is given in two ways", quote(name));
  if (args.has(name)) list.assign(sides.size(), args.integer(name));
  if (!plural.empty()) list.assign(plural.begin(), plural.end());
  for (const int64_t number : list) {
    if (number < least || number > INT32_MAX) fail("{} is out of range for {}", number, quote(name));
  }
  return list;
}

bool all_are(const List& list, int64_t value) { return std::ranges::count(list, value) == std::ssize(list); }

struct Geometry {
  Geometry(Args args, int64_t least_kernel)
      : kernel(read_list(args, "kernel", least_kernel)),
        strides(read_list(args, "stride", 1)),
        dilations(read_list(args, "dilation", 1)),
        pads(read_pads(args)),
        legacy_pad(args.integer("legacy_pad", kExplicit)),
        groups(args.integer("group", 1)) {
    if (legacy_pad < kExplicit || legacy_pad > kCaffePooling) fail("legacy_pad must be 0 to 3, not {}", legacy_pad);
    if ((legacy_pad == kValid || legacy_pad == kSame) && !pads.empty()) fail("legacy_pad {} takes no pads", legacy_pad);
    if (legacy_pad == kSame && !all_are(dilations, 1)) fail("legacy_pad 2 (SAME) takes no dilation");
    if (groups < 1) fail("the group count must be positive, not {}", groups);
  }

  Arguments arguments() const {
    Arguments result;
    if (!kernel.empty()) result.emplace_back("kernel", kernel);
    if (!strides.empty()) result.emplace_back("strides", strides);
    if (!dilations.empty()) result.emplace_back("dilations", dilations);
    if (!pads.empty()) result.emplace_back("pads", pads);
    if (legacy_pad == kSame) result.emplace_back("padding", "same_centred");
    if (legacy_pad == kCaffePooling) result.emplace_back("rounding", "caffe");
    if (groups != 1) result.emplace_back("groups", groups);
    return result;
  }

  List kernel, strides, dilations, pads;
  int64_t legacy_pad, groups;
};

Geometry conv_geometry(Args args) {
  Geometry geometry(args, 1);
  if (geometry.legacy_pad == kCaffePooling) fail("legacy_pad 3 is for pools only");
  return geometry;
}

void lower_conv(Lowering& op) {
  const Order order(op.args);
  std::vector<Value> inputs(op.inputs().begin(), op.inputs().end());
  for (size_t i = 0; i < 2; ++i) inputs[i] = order.to_channels_first(inputs[i]);
  op.set(order.from_channels_first(emit(kConv, inputs, conv_geometry(op.args).arguments())));
}

void lower_conv_transpose(Lowering& op) {
  Geometry geometry = conv_geometry(op.args);
  geometry.legacy_pad = kExplicit;  // Here both VALID and SAME mean no padding.
  // Extra elements at the end are the same as less padding there.
  const List extra = read_list(op.args, "adj", 0);
  if (geometry.pads.empty()) geometry.pads.resize(2 * extra.size());
  if (!extra.empty() && geometry.pads.size() != 2 * extra.size()) fail("it needs two pads for each entry of adjs");
  for (size_t i = 0; i < extra.size(); ++i) {
    if (extra[i] >= (i < geometry.strides.size() ? geometry.strides[i] : 1))
      fail("adj must be smaller than the stride");
    geometry.pads[extra.size() + i] -= extra[i];
  }
  const Order order(op.args);
  const Value x = order.to_channels_first(op.input(0));
  Value y = emit(kConvInputGradient, {x, order.to_channels_first(op.input(1))}, geometry.arguments());
  if (op.has_input(2)) y = y + per_channel(op.input(2), y);
  op.set(order.from_channels_first(y));
}

void lower_pool(Lowering& op, const Primitive& pool) {
  Arguments arguments = pool_geometry(op.args);
  if (op.args.flag("count_include_pad") && &pool == &kAveragePool) arguments.emplace_back("count_padding", 1);
  const Order order(op.args);
  op.set(order.from_channels_first(emit(pool, {order.to_channels_first(op.input(0))}, std::move(arguments))));
}

// From `shared_buffer` on, these are hints for Caffe2's engines, which change no result.
#define BACKFLOW_WINDOW_ARGUMENTS                                                                                   \
  "kernel kernel_h kernel_w kernels stride stride_h stride_w strides pad pad_t pad_l pad_b pad_r pads legacy_pad "  \
  "order shared_buffer deterministic cudnn_state force_algo force_algo_fwd force_algo_dgrad force_algo_wgrad algo " \
  "convolution_transform_strategy "
#define BACKFLOW_DILATED_WINDOW_ARGUMENTS BACKFLOW_WINDOW_ARGUMENTS "dilation dilation_h dilation_w dilations "

constexpr OperatorType conv(std::string_view name) {
  return {.name = name,
          .doc = "(x, w, [bias]): convolution over 1 to 3 axes.",
          .inputs = {2, 3},
          .arguments = BACKFLOW_DILATED_WINDOW_ARGUMENTS "group no_gradient_to_input",
          .lower = lower_conv};
}

constexpr OperatorType max_pool(std::string_view name) {
  return {.name = name,
          .doc = "The maximum of each window.",
          .arguments = BACKFLOW_DILATED_WINDOW_ARGUMENTS "global_pooling",
          .lower = [](Lowering& op) { lower_pool(op, kMaxPool); }};
}

constexpr OperatorType average_pool(std::string_view name) {
  return {.name = name,
          .doc = "The mean of each window.",
          .arguments = BACKFLOW_DILATED_WINDOW_ARGUMENTS "global_pooling count_include_pad",
          .lower = [](Lowering& op) { lower_pool(op, kAveragePool); }};
}

}  // namespace

Order::Order(Args args) : channels_last_(storage_order(args) == "NHWC") {}

Value Order::per_channel(Value numbers, Value x) const {
  return backflow::per_channel(as_vector(numbers), x, channel_axis());
}

Value Order::to_channels_first(Value x) const { return channels_last_ ? emit(kChannelsFirst, {x}) : x; }

Value Order::from_channels_first(Value x) const { return channels_last_ ? emit(kChannelsLast, {x}) : x; }

List read_pads(Args args) { return read_list(args, "pad", 0, "tlbr"); }

Arguments pool_geometry(Args args) {
  const bool global = args.flag("global_pooling");
  Geometry geometry(args, global ? 0 : 1);
  if (!all_are(geometry.dilations, 1)) fail("a pool takes no dilation");
  if (global) {
    if (!all_are(geometry.pads, 0) || !all_are(geometry.strides, 1)) fail("global_pooling takes no pad and no stride");
    return {};
  }
  const size_t rank = geometry.kernel.size();
  if (rank == 0) fail("it needs a kernel size, or global_pooling");
  for (size_t i = 0; i < geometry.pads.size(); ++i) {
    if (geometry.pads[i] >= geometry.kernel[i % rank]) fail("a pad must be smaller than the kernel");
    if (geometry.legacy_pad == kCaffePooling)
      geometry.pads[i] = geometry.pads[i % rank];  // Caffe pads both sides alike.
  }
  return geometry.arguments();
}

OperatorTable window_operators() {
  static constexpr OperatorType kTable[]{
      conv("Conv"),
      conv("Conv1D"),
      conv("Conv2D"),
      conv("Conv3D"),
      {.name = "ConvTranspose",
       .doc = "(x, w, [bias]): the transpose of a convolution, with `adj` more elements at the end of each axis.",
       .inputs = {2, 3},
       .arguments = BACKFLOW_WINDOW_ARGUMENTS "adj adj_h adj_w adjs group no_gradient_to_input",
       .lower = lower_conv_transpose},
      max_pool("MaxPool"),
      max_pool("MaxPool1D"),
      max_pool("MaxPool2D"),
      max_pool("MaxPool3D"),
      average_pool("AveragePool"),
      average_pool("AveragePool1D"),
      average_pool("AveragePool2D"),
      average_pool("AveragePool3D"),
  };
  return kTable;
}

}  // namespace backflow::caffe2
