// Trigonometric and hyperbolic functions and their inverses, with their vector kernels.
#ifndef HWY_TARGET_INCLUDE  // What comes before the first round.
#include <cmath>

#include "kernels/targets.h"
#include "ops/functions.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

// As a product, which stays accurate near 1 and -1.
Value one_less_square(Value x) { return affine(x, -1, 1) * (x + 1.0); }
Value square_plus_one(Value x) { return x * x + 1.0; }
Value root(Value x) { return emit(kSqrt, {x}); }

}  // namespace
}  // namespace backflow

#define HWY_TARGET_INCLUDE "ops/vectorized/trigonometry.cc"
#include <hwy/foreach_target.h>
#endif

#include "kernels/trigonometry-inl.h"
#include "ops/vectorized/define-inl.h"

namespace backflow {

BACKFLOW_ELEMENTWISE(kSin, on_vectors([](auto x) HWY_ATTR { return sine<0>(x); }, kLikePolynomial)){
    .name = "Sin",
    .doc = "The sine.",
    .infer = infer_same_float,
    .reference = of_reals<std::sin>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kCos, {back.input(0)})); },
    .onnx = "Sin",
};

BACKFLOW_ELEMENTWISE(kCos, on_vectors([](auto x) HWY_ATTR { return sine<1>(x); }, kLikePolynomial)){
    .name = "Cos",
    .doc = "The cosine.",
    .infer = infer_same_float,
    .reference = of_reals<std::cos>,
    .gradient = [](Backward& back) { back.give(0, -(back.grad() * emit(kSin, {back.input(0)}))); },
};

BACKFLOW_ELEMENTWISE(kTan, on_vectors([](auto x) HWY_ATTR { return tan(x); }, kLikePolynomial)){
    .name = "Tan",
    .doc = "The tangent.",
    .infer = infer_same_float,
    .reference = of_reals<std::tan>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * square_plus_one(back.output())); },
    .onnx = "Tan",
};

BACKFLOW_ELEMENTWISE(kAsin, on_vectors([](auto x) HWY_ATTR { return asin(x); }, kLikePolynomial)){
    .name = "Asin",
    .doc = "The inverse sine.",
    .infer = infer_same_float,
    .reference = of_reals<std::asin>,
    .gradient = [](Backward& back) { back.give(0, back.grad() / root(one_less_square(back.input(0)))); },
    .onnx = "Asin",
};

BACKFLOW_ELEMENTWISE(kAcos, on_vectors([](auto x) HWY_ATTR { return acos(x); }, kLikePolynomial)){
    .name = "Acos",
    .doc = "The inverse cosine.",
    .infer = infer_same_float,
    .reference = of_reals<std::acos>,
    .gradient = [](Backward& back) { back.give(0, -(back.grad() / root(one_less_square(back.input(0))))); },
    .onnx = "Acos",
};

BACKFLOW_ELEMENTWISE(kAtan, on_vectors([](auto x) HWY_ATTR { return atan(x); }, kLikePolynomial)){
    .name = "Atan",
    .doc = "The inverse tangent.",
    .infer = infer_same_float,
    .reference = of_reals<std::atan>,
    .gradient = [](Backward& back) { back.give(0, back.grad() / square_plus_one(back.input(0))); },
    .onnx = "Atan",
};

BACKFLOW_ELEMENTWISE(kSinh, on_bundles([](const auto& x) HWY_ATTR { return sinh(x); })){
    .name = "Sinh",
    .doc = "The hyperbolic sine.",
    .infer = infer_same_float,
    .reference = of_reals<std::sinh>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kCosh, {back.input(0)})); },
    .onnx = "Sinh",
};

BACKFLOW_ELEMENTWISE(kCosh, on_bundles([](const auto& x) HWY_ATTR { return cosh(x); })){
    .name = "Cosh",
    .doc = "The hyperbolic cosine.",
    .infer = infer_same_float,
    .reference = of_reals<std::cosh>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kSinh, {back.input(0)})); },
    .onnx = "Cosh",
};

BACKFLOW_ELEMENTWISE(kAsinh, on_vectors([](auto x) HWY_ATTR { return asinh(x); }, kLikePolynomial)){
    .name = "Asinh",
    .doc = "The inverse hyperbolic sine.",
    .infer = infer_same_float,
    .reference = of_reals<std::asinh>,
    .gradient = [](Backward& back) { back.give(0, back.grad() / emit(kCosh, {back.output()})); },
    .onnx = "Asinh",
};

BACKFLOW_ELEMENTWISE(kAcosh, on_vectors([](auto x) HWY_ATTR { return acosh(x); }, kLikePolynomial)){
    .name = "Acosh",
    .doc = "The inverse hyperbolic cosine.",
    .infer = infer_same_float,
    .reference = of_reals<std::acosh>,
    .gradient =
        [](Backward& back) { back.give(0, back.grad() / root(back.input(0) + -1.0) / root(back.input(0) + 1.0)); },
    .onnx = "Acosh",
};

BACKFLOW_ELEMENTWISE(kAtanh, on_vectors([](auto x) HWY_ATTR { return atanh(x); }, kLikePolynomial)){
    .name = "Atanh",
    .doc = "The inverse hyperbolic tangent.",
    .infer = infer_same_float,
    .reference = of_reals<std::atanh>,
    .gradient = [](Backward& back) { back.give(0, back.grad() / one_less_square(back.input(0))); },
    .onnx = "Atanh",
};

#if HWY_ONCE
PrimitiveTable trigonometric_primitives() {
  static constexpr std::array kTable{&kSin,  &kCos,  &kTan,   &kAsin,  &kAcos, &kAtan,
                                     &kSinh, &kCosh, &kAsinh, &kAcosh, &kAtanh};
  return kTable;
}
#endif

}  // namespace backflow
