#include "ops/activations.h"

#include <cmath>
#include <numbers>

#include "kernels/elementwise.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

Value saturated(Value x, double bound) { return emit(kSaturate, {x, scalar_like(x, bound)}); }

double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double softsign(double x) { return std::isinf(x) ? std::copysign(1, x) : x / (1 + std::abs(x)); }

void infer_saturate(Inference& node) {
  require_same_dtype(node, 2);
  if (node.rank(1) != 0) fail("the bound must be a scalar, not {}", to_string(node.input(1)));
  infer_same_float(node);
}

}  // namespace

// (1 + tanh(u)) / 2 is Sigmoid(2 u), which does not cancel in the lower tail.
Value gelu_of(Value x, bool by_tanh) {
  if (!by_tanh) return x * emit(kNormalCdf, {x});
  constexpr double kSlope = 4 * kNormalPeak;
  const Value near = saturated(x, 100);
  return x * emit(kSigmoid, {near * affine(near * near, 0.044715 * kSlope, kSlope)});
}

constinit const Primitive kExpm1{
    .name = "Expm1",
    .doc = "exp(x) - 1, with all its digits near 0.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = [](Evaluation& node) { map_reals(node, std::expm1); },
    .opcode = static_cast<int>(kernels::Opcode::kExpm1),
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kExp, {back.input(0)})); },
    .decompose =
        [](const Node& node, const Inference&) {
          const Value half = emit(kTanh, {node.inputs[0] * 0.5});
          return std::vector{half * (emit(kExp, {node.inputs[0]}) + 1.0)};
        },
};

constinit const Primitive kNormalCdf{
    .name = "NormalCdf",
    .doc = "The normal distribution function, with all its digits in the lower tail.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = [](Evaluation& node) { map_reals(node, normal_cdf); },
    .opcode = static_cast<int>(kernels::Opcode::kNormalCdf),
    .gradient =
        [](Backward& back) {
          const Value x = back.input(0);
          back.give(0, back.grad() * (emit(kExp, {x * x * -0.5}) * kNormalPeak));
        },
    .decompose =
        [](const Node& node, const Inference&) {
          return std::vector{affine(emit(kErf, {node.inputs[0] * (1 / std::numbers::sqrt2)}), 0.5, 0.5)};
        },
};

constinit const Primitive kSoftsign{
    .name = "Softsign",
    .doc = "x / (1 + |x|)",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = [](Evaluation& node) { map_reals(node, softsign); },
    .opcode = static_cast<int>(kernels::Opcode::kSoftsign),
    .gradient =
        [](Backward& back) {
          const Value divisor = emit(kAbs, {back.input(0)}) + 1.0;
          back.give(0, back.grad() / divisor / divisor);
        },
    .decompose =
        [](const Node& node, const Inference&) {
          const Value x = saturated(node.inputs[0], 1e30);
          return std::vector{x / (emit(kAbs, {x}) + 1.0)};
        },
};

constinit const Primitive kSaturate{
    .name = "Saturate",
    .doc =
        "(x, bound): x, kept within the bound of 0, on its way to a function that is flat beyond it. The gradient "
        "passes unchanged.",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_saturate,
    .reference =
        [](Evaluation& node) {
          node.set(combine(node.input(0), node.input(1), node.shape(), []<class T>(T x, T bound) {
            return kSmaller(kLarger(x, kWrappingSub(T{0}, bound)), bound);
          }));
        },
    .opcode = static_cast<int>(kernels::Opcode::kSaturate),
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, back.grad()); },
    .decompose =
        [](const Node& node, const Inference&) {
          return std::vector{emit(kMin, {emit(kMax, {node.inputs[0], -node.inputs[1]}), node.inputs[1]})};
        },
};

PrimitiveTable activation_primitives() {
  static constexpr std::array kTable{&kExpm1, &kNormalCdf, &kSoftsign, &kSaturate};
  return kTable;
}

}  // namespace backflow
