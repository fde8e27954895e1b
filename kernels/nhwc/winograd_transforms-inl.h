// The transforms of F(4, 3), at the points 0, a, -a, b, -b and infinity. With a = 5/8 and b = 3/2 their constants are
// exact, and they lose fewer digits than with the usual 1 and 2.
//
// With x, w and dy each taken to the six points, y comes back from the products x * w, and dw from x * dy. Both need
// kPointWeights, which go with x.
#if defined(BACKFLOW_KERNELS_NHWC_WINOGRAD_TRANSFORMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_NHWC_WINOGRAD_TRANSFORMS_INL_H
#undef BACKFLOW_KERNELS_NHWC_WINOGRAD_TRANSFORMS_INL_H
#else
#define BACKFLOW_KERNELS_NHWC_WINOGRAD_TRANSFORMS_INL_H
#endif

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

constexpr int kPoints = 6;
constexpr float kA = 0.625F, kB = 1.5F, kAA = kA * kA, kBB = kB * kB;

/// One over the product of a point's distances from the other finite ones.
constexpr double kWeightOfA = 1 / (2.0 * kAA * (kAA - kBB)), kWeightOfB = 1 / (2.0 * kBB * (kBB - kAA));
constexpr double kPointWeights[kPoints] = {1 / double{kAA * kBB}, kWeightOfA, kWeightOfA, kWeightOfB, kWeightOfB, 1};

HWY_INLINE Vector plus_times(Vector x, float factor, Vector y) { return hn::MulAdd(splat(factor), y, x); }
HWY_INLINE Vector minus_times(Vector x, float factor, Vector y) { return hn::NegMulAdd(splat(factor), y, x); }

/// For each point, the inputs times the coefficients of the polynomial whose roots are the other finite points.
HWY_INLINE void transform_line(const Vector (&x)[kPoints], Vector (&out)[kPoints]) {
  const Vector even_a = minus_times(x[4], kBB, x[2]), odd_a = minus_times(x[3], kBB, x[1]);
  const Vector even_b = minus_times(x[4], kAA, x[2]), odd_b = minus_times(x[3], kAA, x[1]);
  out[0] = minus_times(even_a, kAA, minus_times(x[2], kBB, x[0]));
  out[1] = plus_times(even_a, kA, odd_a);
  out[2] = minus_times(even_a, kA, odd_a);
  out[3] = plus_times(even_b, kB, odd_b);
  out[4] = minus_times(even_b, kB, odd_b);
  out[5] = minus_times(minus_times(x[5], kBB, x[3]), kAA, odd_a);
}

/// A polynomial of three or four terms, at each point.
template <int kTerms>
  requires(kTerms < kPoints)
HWY_INLINE void transform_line(const Vector (&terms)[kTerms], Vector (&out)[kPoints]) {
  const Vector even_a = plus_times(terms[0], kAA, terms[2]), even_b = plus_times(terms[0], kBB, terms[2]);
  Vector odd_a = terms[1], odd_b = terms[1];
  if constexpr (kTerms == 4) {
    odd_a = plus_times(odd_a, kAA, terms[3]);
    odd_b = plus_times(odd_b, kBB, terms[3]);
  }
  out[0] = terms[0];
  out[1] = plus_times(even_a, kA, odd_a);
  out[2] = minus_times(even_a, kA, odd_a);
  out[3] = plus_times(even_b, kB, odd_b);
  out[4] = minus_times(even_b, kB, odd_b);
  out[5] = terms[kTerms - 1];
}

/// The transpose of that: output i sums the products times their points to the power i.
template <int kTerms>
  requires(kTerms < kPoints)
HWY_INLINE void transform_line(const Vector (&products)[kPoints], Vector (&out)[kTerms]) {
  const Vector even_a = products[1] + products[2], odd_a = products[1] - products[2];
  const Vector even_b = products[3] + products[4], odd_b = products[3] - products[4];
  out[0] = products[0] + even_a + even_b;
  out[1] = plus_times(splat(kA) * odd_a, kB, odd_b);
  if constexpr (kTerms == 3) {
    out[2] = plus_times(plus_times(products[5], kAA, even_a), kBB, even_b);
  } else {
    out[2] = plus_times(splat(kAA) * even_a, kBB, even_b);
    out[3] = plus_times(plus_times(products[5], kAA * kA, odd_a), kBB * kB, odd_b);
  }
}

/// Transforms a square, down and then across. Its two sizes say which of the three transforms it is.
template <int kFrom, int kTo, class Read, class Write>
HWY_INLINE void transform_square(const Read& read, const Write& write) {
  Vector halfway[kTo][kFrom], line[kFrom], result[kTo];
  BACKFLOW_UNROLL
  for (int j = 0; j < kFrom; ++j) {
    BACKFLOW_UNROLL
    for (int i = 0; i < kFrom; ++i) line[i] = read(i, j);
    transform_line(line, result);
    BACKFLOW_UNROLL
    for (int i = 0; i < kTo; ++i) halfway[i][j] = result[i];
  }
  BACKFLOW_UNROLL
  for (int i = 0; i < kTo; ++i) {
    transform_line(halfway[i], result);
    BACKFLOW_UNROLL
    for (int j = 0; j < kTo; ++j) write(i, j, result[j]);
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
