// ONNX's convolutions.
#include "ops/channels.h"
#include "ops/functions.h"
#include "ops/onnx/tables.h"
#include "ops/onnx/windows.h"
#include "ops/window.h"

namespace backflow::onnx {
namespace {

void conv(Lowering& op) { op.set(emit(kConv, op.inputs().first(op.has_input(2) ? 3 : 2), window_geometry(op.args))); }

// Extra elements at the end are the same as less padding there.
Value transposed_with_pads(const Lowering& op, Arguments geometry) {
  const std::span<const int64_t> extra = op.args.integers("output_padding");
  if (!extra.empty()) {
    const std::span<const int64_t> given = Args(geometry).integers("pads");
    std::vector<int64_t> pads(given.begin(), given.end());
    if (pads.empty()) pads.resize(2 * extra.size());
    if (pads.size() != 2 * extra.size()) fail("it needs two pads for each entry of output_padding");
    for (size_t i = 0; i < extra.size(); ++i) {
      if (extra[i] < 0 || extra[i] > INT32_MAX) fail("{} is out of range for \"output_padding\"", extra[i]);
      pads[extra.size() + i] -= extra[i];
    }
    std::erase_if(geometry, [](const Argument& argument) { return argument.name == "pads"; });
    geometry.emplace_back("pads", std::move(pads));
  }
  return emit(kConvInputGradient, {op.input(0), op.input(1)}, std::move(geometry));
}

// The pads depend on the input's size, so they are cut from the whole result.
Value transposed_to_size(const Lowering& op, Arguments geometry) {
  const bool upper = Args(geometry).text("padding", "") == "same_upper";
  std::erase_if(geometry, [](const Argument& argument) { return argument.name.starts_with("pad"); });
  const Value whole = emit(kConvInputGradient, {op.input(0), op.input(1)}, std::move(geometry));
  const Value dims = dimensions(whole, 2);
  const Value wanted = op.args.integers("output_shape").empty()
                           ? per_axis(op.args, "strides", dims, 1) * dimensions(op.input(0), 2)
                           : per_axis(op.args, "output_shape", dims, 0);
  const Value excess = dims + per_axis(op.args, "output_padding", dims, 0) - wanted;
  const Value total = emit(kMax, {excess, scalar_like(dims, 0)});
  const Value half = total / scalar_like(dims, 2);
  const Value start = join({integers(op.graph, {0, 0}), upper ? half : total - half});
  const Value shape = join({dimensions(whole, 0, 2), wanted});
  return extended(emit(kSlice, {whole, start, start + shape}), shape);
}

void conv_transpose(Lowering& op) {
  const Arguments geometry = window_geometry(op.args);
  const bool by_size = !op.args.integers("output_shape").empty() || Args(geometry).has("padding");
  const Value y = by_size ? transposed_to_size(op, geometry) : transposed_with_pads(op, geometry);
  op.set(op.has_input(2) ? y + per_channel(op.input(2), y) : y);
}

// The channels are not known here, so they cannot be the groups of a Conv. Each tap is a shifted copy instead.
void causal_conv(Lowering& op) {
  const Value x = expect_rank(op.input(0), 3, "the input");
  const Value w = expect_shape(op.input(1), join({dimension(x, 1), integers(op.graph, {1, -1})}), "the weight");
  const Value taps = dimension(w, 2);
  const Value state_shape = join({dimensions(x, 0, 2), plus(taps, -1)});
  const Value past = op.has_input(3) ? expect_shape(op.input(3), state_shape, "the past state")
                                     : broadcast(scalar_like(x, 0), state_shape);
  const Value whole = join({past, x}, 2);
  const Value length = dimension(x, 2);
  const Value shifts = unsqueeze(count_to(as_scalar(taps)), 1);
  const Value shifted = gather(whole, shifts + count_to(as_scalar(length)), 2);
  Value y = emit(kSqueeze, {matmul(w, shifted), integers(op.graph, {2})});
  if (op.has_input(2)) y = y + per_channel(op.input(2), y);
  op.set(chosen(op.args, "activation", {"none", "silu", "swish"}) == "none" ? y : y * emit(kSigmoid, {y}));
  op.set(emit(kSlice, {whole, length, integers(op.graph, {kToEnd}), integers(op.graph, {2})}), 1);
}

// A scale or a zero point as float64: one number, or one for each place along an axis of x.
Value spread(Value numbers, Value x, int64_t axis) {
  return per_channel(broadcast(cast(as_vector(numbers), DType::kFloat64), dimension(x, axis)), x, axis);
}

// Float64 holds every sum of products of bytes exactly.
Value integer_sums(const Lowering& op, size_t x_zero, size_t weight, size_t weight_zero) {
  Value x = cast(op.input(0), DType::kFloat64);
  Value w = cast(op.input(weight), DType::kFloat64);
  if (op.has_input(x_zero)) x = x - cast(as_scalar(op.input(x_zero)), DType::kFloat64);
  if (op.has_input(weight_zero)) w = w - spread(op.input(weight_zero), w, 0);
  return emit(kConv, {x, w}, window_geometry(op.args));
}

void quantized_conv(Lowering& op) {
  Value sums = integer_sums(op, 2, 3, 5);
  if (op.has_input(8)) sums = sums + spread(op.input(8), sums, 1);
  const Value scales = as_scalar(op.input(1)) * op.input(4);
  const Value steps = sums * spread(scales / as_scalar(op.input(6)), sums, 1);
  const Value rounded = emit(kRound, {steps});
  op.set(cast_like(rounded + cast(as_scalar(op.input(7)), DType::kFloat64), op.input(7)));
}

constexpr std::string_view kConvArguments = "kernel_shape strides dilations pads auto_pad group";

}  // namespace

OperatorTable convolution_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Conv",
       .doc = "(x, w, [bias]): convolution over 1 to 3 axes.",
       .inputs = {2, 3},
       .arguments = kConvArguments,
       .lower = conv},
      {.name = "ConvTranspose",
       .doc = "(x, w, [bias]): the transpose of a convolution over 1 to 3 axes.",
       .inputs = {2, 3},
       .arguments = "kernel_shape strides dilations pads auto_pad group output_padding output_shape",
       .lower = conv_transpose},
      {.name = "CausalConvWithState",
       .doc = "(x, w, [bias, past]) -> (y, [present]): convolves each channel of a sequence with its own past.",
       .inputs = {2, 4},
       .outputs = {1, 2},
       .arguments = "activation",
       .lower = causal_conv},
      {.name = "ConvInteger",
       .doc = "(x, w, [zero of x, zero of w]): convolution of bytes, as int32.",
       .inputs = {2, 4},
       .arguments = kConvArguments,
       .lower = [](Lowering& op) { op.set(cast(integer_sums(op, 2, 1, 3), DType::kInt32)); }},
      {.name = "QLinearConv",
       .doc = "(x, scale, zero, w, scale, zero, scale of y, zero of y, [bias]): convolution of quantised tensors.",
       .inputs = {8, 9},
       .arguments = kConvArguments,
       .lower = quantized_conv},
  };
  return kTable;
}

}  // namespace backflow::onnx
