// Arithmetic and the elementary functions, with their vector kernels.
#ifndef HWY_TARGET_INCLUDE  // What comes before the first round.
#include <cmath>
#include <numbers>

#include "kernels/targets.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/settings.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

void map_numbers(Evaluation& node, const BinaryFunction& of_first) {
  node.set(combine(node.input(0), node.input(0), node.shape(), of_first));
}

constexpr auto kNegated = []<class T>(T x, T) { return T(-Wrapping<T>(x)); };

void extremum_gradient(Backward& back) {
  const auto [x, y] = back.inputs<2>();
  const Value share = select(equal(x, y), back.grad() * 0.5, back.grad());
  const Value zero = scalar_like(back.grad(), 0);
  for (size_t i = 0; i < 2; ++i) {
    if (back.wants(i)) give_summed(back, i, select(equal(back.input(i), back.output()), share, zero));
  }
}

}  // namespace
}  // namespace backflow

#define HWY_TARGET_INCLUDE "ops/vectorized/arithmetic.cc"
#include <hwy/foreach_target.h>
#endif

#include "ops/vectorized/define-inl.h"

namespace backflow {

BACKFLOW_ELEMENTWISE(kNeg, on_vectors([](auto x) HWY_ATTR { return hn::Neg(x); })){
    .name = "Neg",
    .doc = "-x",
    .infer = infer_same,
    .reference = [](Evaluation& node) { map_numbers(node, kNegated); },
    .gradient = [](Backward& back) { back.give(0, -back.grad()); },
    .onnx = "Neg",
};

BACKFLOW_ELEMENTWISE(kAbs, on_vectors([](auto x) HWY_ATTR { return hn::AndNot(splat(-0.0F), x); })){
    .name = "Abs",
    .doc = "|x|. The gradient at 0 is 0.",
    .infer = infer_same,
    .reference =
        [](Evaluation& node) {
          map_numbers(node, []<class T>(T x, T) { return std::signbit(x) ? kNegated(x, x) : x; });
        },
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kSign, {back.input(0)})); },
    .onnx = "Abs",
};

BACKFLOW_ELEMENTWISE(kAffine,
                     on_vectors([](auto x, float a, float b) HWY_ATTR { return hn::MulAdd(x, splat(a), splat(b)); })){
    .name = "Affine",
    .doc = "x * scale + shift",
    .arguments = "scale shift",
    .infer = infer_same_float,
    .reference =
        [](Evaluation& node) {
          const auto [scale, shift] = AffineSettings::of(node.args);
          const Elements<double> x(node.input(0));
          Result<double> y(node.shape());
          for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i] * scale + shift;
          node.set(y);
        },
    .vector_constants =
        [](Args args) {
          const auto [scale, shift] = AffineSettings::of(args);
          return std::array{static_cast<float>(scale), static_cast<float>(shift)};
        },
    .gradient =
        [](Backward& back) {
          const double scale = AffineSettings::of(back.args).scale;
          back.give(0, scale == 1 ? back.grad() : back.grad() * scale);
        },
};

BACKFLOW_ELEMENTWISE(kAdd, on_vectors([](auto x, auto y) HWY_ATTR { return x + y; })){
    .name = "Add",
    .doc = "x + y",
    .inputs = 2,
    .traits = kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kWrappingAdd); },
    .gradient =
        [](Backward& back) {
          if (back.wants(0)) give_summed(back, 0, back.grad());
          if (back.wants(1)) give_summed(back, 1, back.grad());
        },
    .onnx = "Add",
};

BACKFLOW_ELEMENTWISE(kSub, on_vectors([](auto x, auto y) HWY_ATTR { return x - y; })){
    .name = "Sub",
    .doc = "x - y",
    .inputs = 2,
    .traits = kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kWrappingSub); },
    .gradient =
        [](Backward& back) {
          if (back.wants(0)) give_summed(back, 0, back.grad());
          if (back.wants(1)) give_summed(back, 1, -back.grad());
        },
    .onnx = "Sub",
};

BACKFLOW_ELEMENTWISE(kMul, on_vectors([](auto x, auto y) HWY_ATTR { return x * y; })){
    .name = "Mul",
    .doc = "x * y",
    .inputs = 2,
    .traits = kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kWrappingMul); },
    .gradient =
        [](Backward& back) {
          const auto [x, y] = back.inputs<2>();
          if (back.wants(0)) give_summed(back, 0, back.grad() * y);
          if (back.wants(1)) give_summed(back, 1, back.grad() * x);
        },
    .onnx = "Mul",
};

BACKFLOW_ELEMENTWISE(kDiv, on_vectors([](auto x, auto y) HWY_ATTR { return x / y; }, kLikeDivision)){
    .name = "Div",
    .doc = "x / y. Integers round towards zero.",
    .inputs = 2,
    .traits = kFallible | kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kQuotient); },
    .gradient =
        [](Backward& back) {
          const Value scaled = back.grad() / back.input(1);
          if (back.wants(0)) give_summed(back, 0, scaled);
          if (back.wants(1)) give_summed(back, 1, -(scaled * back.output()));
        },
    .onnx = "Div",
};

BACKFLOW_ELEMENTWISE(kMax, on_vectors([](auto x, auto y) HWY_ATTR { return maximum(x, y); })){
    .name = "Max",
    .doc = "The larger of x and y. At a tie each gets half of the gradient.",
    .inputs = 2,
    .traits = kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kLarger); },
    .gradient = extremum_gradient,
};

BACKFLOW_ELEMENTWISE(kMin, on_vectors([](auto x, auto y) HWY_ATTR { return minimum(x, y); })){
    .name = "Min",
    .doc = "The smaller of x and y. At a tie each gets half of the gradient.",
    .inputs = 2,
    .traits = kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kSmaller); },
    .gradient = extremum_gradient,
};

BACKFLOW_ELEMENTWISE(kSqrt, on_vectors([](auto x) HWY_ATTR { return hn::Sqrt(x); }, kLikeDivision)){
    .name = "Sqrt",
    .doc = "The square root.",
    .infer = infer_same_float,
    .reference = of_reals<std::sqrt>,
    .gradient = [](Backward& back) { back.give(0, back.grad() / (back.output() * 2)); },
    .onnx = "Sqrt",
};

BACKFLOW_ELEMENTWISE(kExp, on_bundles<exp>()){
    .name = "Exp",
    .doc = "e to the power of x.",
    .infer = infer_same_float,
    .reference = of_reals<std::exp>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * back.output()); },
    .onnx = "Exp",
};

BACKFLOW_ELEMENTWISE(kExpm1, on_bundles<expm1>()){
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

BACKFLOW_ELEMENTWISE(kSin, on_vectors([](auto x) HWY_ATTR { return sine(x, 0); }, kLikePolynomial)){
    .name = "Sin",
    .doc = "The sine.",
    .infer = infer_same_float,
    .reference = of_reals<std::sin>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kCos, {back.input(0)})); },
    .onnx = "Sin",
};

BACKFLOW_ELEMENTWISE(kCos, on_vectors([](auto x) HWY_ATTR { return sine(x, 1); }, kLikePolynomial)){
    .name = "Cos",
    .doc = "The cosine.",
    .infer = infer_same_float,
    .reference = of_reals<std::cos>,
    .gradient = [](Backward& back) { back.give(0, -(back.grad() * emit(kSin, {back.input(0)}))); },
};

BACKFLOW_ELEMENTWISE(kErf, on_bundles<erf>()){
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
PrimitiveTable arithmetic_primitives() {
  static constexpr std::array kTable{&kNeg, &kAbs,  &kAffine, &kAdd,   &kSub, &kMul, &kDiv, &kMax,
                                     &kMin, &kSqrt, &kExp,    &kExpm1, &kLog, &kSin, &kCos, &kErf};
  return kTable;
}
#endif

}  // namespace backflow
