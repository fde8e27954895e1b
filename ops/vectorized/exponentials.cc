// Exponentials, logarithms and powers, with their vector kernels.
#ifndef HWY_TARGET_INCLUDE  // What comes before the first round.
#include <cmath>
#include <numbers>

#include "kernels/elementwise_loops.h"
#include "kernels/targets.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

constexpr auto kPower = []<class T>(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (std::signbit(exponent)) base = kQuotient(T{1}, base);
    T result = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, base = kWrappingMul(base, base)) {
      if ((bits & 1) != 0) result = kWrappingMul(result, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
};

void pow_gradient(Backward& back) {
  const auto [x, y] = back.inputs<2>();
  const Value zero = scalar_like(back.grad(), 0);
  const Value one = scalar_like(back.grad(), 1);
  // x^0 and 0^y are constant. Moving the operand, not the result, keeps infinities out of higher derivatives too.
  if (back.wants(0)) {
    const Value base = select(emit(kAnd, {equal(y, zero), equal(x, zero)}), one, x);
    give_summed(back, 0, back.grad() * (y * emit(kPow, {base, y - one})));
  }
  if (back.wants(1)) give_summed(back, 1, back.grad() * (back.output() * emit(kLog, {select(equal(x, zero), one, x)})));
}

}  // namespace
}  // namespace backflow

#define HWY_TARGET_INCLUDE "ops/vectorized/exponentials.cc"
#include <hwy/foreach_target.h>
#endif

#include "kernels/erf-inl.h"
#include "kernels/power-inl.h"
#include "ops/vectorized/define-inl.h"

namespace backflow {

BACKFLOW_ELEMENTWISE(kExp, on_bundles([](const auto& x) HWY_ATTR { return exp(x); })){
    .name = "Exp",
    .doc = "e to the power of x.",
    .infer = infer_same_float,
    .reference = of_reals<std::exp>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * back.output()); },
    .onnx = "Exp",
};

BACKFLOW_ELEMENTWISE(kExpm1, on_bundles([](const auto& x) HWY_ATTR { return expm1(x); })){
    .name = "Expm1",
    .doc = "exp(x) - 1, with all its digits near 0.",
    .infer = infer_same_float,
    .reference = of_reals<std::expm1>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kExp, {back.input(0)})); },
    .decompose =
        [](const Node& node, const Inference&) {
          const Value half = emit(kTanh, {node.inputs[0] * 0.5});
          return std::vector{half * (emit(kExp, {node.inputs[0]}) + 1.0)};
        },
};

BACKFLOW_ELEMENTWISE(kLog, on_vectors([](auto x) HWY_ATTR { return log(x); }, kLikePolynomial)){
    .name = "Log",
    .doc = "The natural logarithm.",
    .infer = infer_same_float,
    .reference = of_reals<std::log>,
    .gradient = [](Backward& back) { back.give(0, back.grad() / back.input(0)); },
    .onnx = "Log",
};

BACKFLOW_ELEMENTWISE(kPow, on_bundles([](const auto& x, const auto& y) HWY_ATTR { return pow(x, y); })){
    .name = "Pow",
    .doc = "x to the power of y.",
    .inputs = 2,
    .traits = kFallible | kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kPower); },
    .loop = kernels::one_by_one<kPower>,
    .gradient = pow_gradient,
    .onnx = "Pow",
};

BACKFLOW_ELEMENTWISE(kErf, on_bundles([](const auto& x) HWY_ATTR { return erf(x); })){
    .name = "Erf",
    .doc = "The error function.",
    .infer = infer_same_float,
    .reference = of_reals<std::erf>,
    .gradient =
        [](Backward& back) {
          const Value x = back.input(0);
          back.give(0, back.grad() * (emit(kExp, {-(x * x)}) * (2 * std::numbers::inv_sqrtpi)));
        },
    .onnx = "Erf",
};

#if HWY_ONCE
PrimitiveTable exponential_primitives() {
  static constexpr std::array kTable{&kExp, &kExpm1, &kLog, &kPow, &kErf};
  return kTable;
}
#endif

}  // namespace backflow
