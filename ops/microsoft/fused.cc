// Products and convolutions with what follows them, and activations.
#include <algorithm>

#include "ops/microsoft/shorthand.h"
#include "ops/microsoft/tables.h"
#include "ops/onnx/matrices.h"
#include "ops/registry.h"

namespace backflow::microsoft {
namespace {

constexpr std::string_view kActivation = "activation";

Arguments without_activation(const Lowering& op) {
  Arguments arguments = op.args.all();
  std::erase_if(arguments,
                [](const Argument& one) { return one.name.starts_with(kActivation) || one.name == kOmittedInputs; });
  return arguments;
}

void fused_gemm(Lowering& op) {
  const Value y = onnx::lowered("Gemm", op.inputs(), without_activation(op));
  if (!op.args.has(kActivation)) return op.set(y);
  Arguments settings;
  for (const char* name : {"alpha", "beta", "gamma"}) {
    const std::string attribute = fmt::format("{}_{}", kActivation, name);
    if (op.args.has(attribute)) settings.emplace_back(name, op.args.real(attribute));
  }
  const std::string_view type = chosen(op.args, kActivation,
                                       {"Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Selu",
                                        "Softplus", "Softsign", "ThresholdedRelu"});
  op.set(onnx::lowered(type, {y}, std::move(settings)));
}

void fused_conv(Lowering& op) {
  const Value sum = plus_any(onnx::lowered("Conv", op.inputs().first(op.has_input(2) ? 3 : 2), without_activation(op)),
                             optional_input(op, 3));
  if (!op.args.has(kActivation)) return op.set(sum);
  const std::string_view type =
      chosen(op.args, kActivation, {"Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"});
  const std::span<const float> numbers = op.args.reals("activation_params");
  const size_t count = type == "LeakyRelu" ? 1 : type == "HardSigmoid" || type == "Clip" ? 2 : 0;
  if (numbers.size() != count) fail("{} takes {} activation_params, not {}", type, count, numbers.size());
  if (type == "Clip")
    return op.set(onnx::lowered(type, {sum, float_like(sum, numbers[0]), float_like(sum, numbers[1])}));
  Arguments settings;
  for (size_t i = 0; i < count; ++i) settings.emplace_back(i == 0 ? "alpha" : "beta", numbers[i]);
  op.set(onnx::lowered(type, {sum}, std::move(settings)));
}

// [rows, batch..., columns]  =>  [batch..., rows, columns]
Value with_batch_first(Value x) {
  const Value rows = dimension(x, 0), batch = dimensions(x, 1, -1), columns = dimension(x, -1);
  const Value moved = onnx::transpose(reshape(x, join({rows, onnx::product_of(batch), columns})), {1, 0, 2});
  return reshape(moved, join({batch, rows, columns}));
}

void fused_matmul(Lowering& op) {
  const Value a = op.args.flag("transBatchA") ? with_batch_first(op.input(0)) : op.input(0);
  const Value b = op.args.flag("transBatchB") ? with_batch_first(op.input(1)) : op.input(1);
  const bool turns_a = op.args.flag("transA"), turns_b = op.args.flag("transB");
  const Value y = turns_a || turns_b ? matmul(a, b, turns_a, turns_b) : onnx::product(a, b);
  const double alpha = op.args.real("alpha", 1);
  op.set(alpha == 1 ? y : y * alpha);
}

void dynamic_product(Lowering& op) {
  const std::vector<Value> a = onnx::lowered_outputs("DynamicQuantizeLinear", {op.input(0)}, {}, 3);
  const Value y = dequantized_product(a[0], a[1], a[2], op.input(1), op.input(2), optional_input(op, 3));
  op.set(plus_any(y, optional_input(op, 4)));
}

void product_to_float(Lowering& op) {
  const Value y = dequantized_product(op.input(0), op.input(2), optional_input(op, 4), op.input(1), op.input(3),
                                      optional_input(op, 5));
  op.set(plus_any(y, optional_input(op, 6)));
}

template <bool kByTanh>
void biased_gelu(Lowering& op) {
  op.set(gelu_of(plus_any(op.input(0), optional_input(op, 1)), kByTanh));
}

}  // namespace

Value dequantized_product(Value a, Value a_scale, Value a_zero, Value b, Value b_scale, Value b_zero) {
  const Value sums = cast_like(onnx::lowered("MatMulInteger", {a, b, a_zero, b_zero}), b_scale);
  return sums * (a_scale * b_scale);
}

OperatorTable fused_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Gelu", .doc = "x times the normal distribution function at x.", .lower = biased_gelu<false>},
      {.name = "BiasGelu", .doc = "(x, bias): Gelu(x + bias)", .inputs = 2, .lower = biased_gelu<false>},
      {.name = "FastGelu",
       .doc = "(x, [bias]): Gelu(x + bias), approximated by tanh.",
       .inputs = {1, 2},
       .lower = biased_gelu<true>},
      {.name = "QuickGelu",
       .doc = "x * Sigmoid(alpha * x)",
       .arguments = "alpha",
       .lower =
           [](Lowering& op) {
             const Value x = op.input(0);
             const double alpha = op.args.real("alpha", 1.702F);
             op.set(x * emit(kSigmoid, {alpha == 1 ? x : x * alpha}));
           }},
      {.name = "FusedMatMul",
       .doc = "alpha * A B, with each perhaps transposed, or with its first axis moved behind its batch.",
       .inputs = 2,
       .arguments = "alpha transA transB transBatchA transBatchB",
       .lower = fused_matmul},
      {.name = "FusedGemm",
       .doc = "(A, B, [C]): Gemm, and then the `activation`.",
       .inputs = {2, 3},
       .arguments = "alpha beta transA transB activation activation_alpha activation_beta activation_gamma",
       .lower = fused_gemm},
      {.name = "FusedConv",
       .doc = "(x, w, [bias, z]): Conv, plus z, and then the `activation`.",
       .inputs = {2, 4},
       .arguments = "kernel_shape strides dilations pads auto_pad group activation activation_params",
       .lower = fused_conv},
      {.name = "DynamicQuantizeMatMul",
       .doc = "(a, b, scale of b, [zero point of b, bias]): DynamicQuantizeLinear of a, and then MatMulIntegerToFloat.",
       .inputs = {3, 5},
       .lower = dynamic_product},
      {.name = "MatMulIntegerToFloat",
       .doc =
           "(a, b, scale of a, of b, [zero point of a, of b, bias]): MatMulInteger, times both scales, plus the bias.",
       .inputs = {4, 7},
       .lower = product_to_float},
  };
  return kTable;
}

}  // namespace backflow::microsoft
