// Elementary functions, within 3 ulp over the whole range. The polynomials are minimax fits on the stated intervals.
#if defined(BACKFLOW_KERNELS_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_MATH_INL_H
#undef BACKFLOW_KERNELS_MATH_INL_H
#else
#define BACKFLOW_KERNELS_MATH_INL_H
#endif

#include <cmath>
#include <limits>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

constexpr hn::RebindToSigned<Floats> kInts;
using IntVector = hn::Vec<hn::RebindToSigned<Floats>>;

/// Coefficients go from the constant up.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

/// Adding this to a small float rounds it to an integer, which then lies in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
// The first part has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860677e-6f;

/// exp(x) = 2^exponent * (1 + fraction). The exponent is held modulo 2^22.
struct ExpParts {
  IntVector exponent;
  Vector fraction;
};

HWY_INLINE ExpParts exp_parts(Vector x) {
  const Vector rounded = hn::MulAdd(x, splat(1.44269502f), splat(kRounder));
  const Vector n = rounded - splat(kRounder);
  const Vector r = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));  // |r| <= ln(2) / 2
  const Vector p = polynomial(r, 0.49999997f, 0.166665465f, 0.0416674353f, 0.00836625881f, 0.00138706458f);
  return {hn::BitCast(kInts, rounded), hn::MulAdd(p, r * r, r)};
}

/// For exponents from -126 to 127.
HWY_INLINE Vector power_of_two(IntVector exponent) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(exponent + hn::Set(kInts, 127)));
}

/// exp(x) where x is not above zero.
HWY_INLINE Vector exp_of_negative(Vector x) {
  // Lanes that would vanish never reach the multiplier, where an underflow is slow.
  const auto vanishes = hn::Lt(x, splat(-104.0f));
  const auto [exponent, fraction] = exp_parts(hn::IfThenZeroElse(vanishes, x));
  const Vector raised = power_of_two(exponent + hn::Set(kInts, 64));  // Normal, even if the result is not.
  return hn::IfThenZeroElse(vanishes, hn::MulAdd(fraction, raised, raised) * splat(0x1p-64f));
}

HWY_INLINE Vector exp(Vector x) {
  const auto vanishes = hn::Lt(x, splat(-104.0f));
  const auto [exponent, fraction] = exp_parts(hn::IfThenZeroElse(vanishes, at_most(x, splat(89.0f))));
  const IntVector half = hn::ShiftRight<1>(exponent);  // Two factors reach both the denormals and infinity.
  return hn::IfThenZeroElse(vanishes, (fraction + splat(1)) * power_of_two(half) * power_of_two(exponent - half));
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector e = exp_of_negative(hn::Or(x, splat(-0.0f)));
  return hn::IfThenElse(hn::Lt(x, zero()), e, splat(1)) / (e + splat(1));
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector size = at_most(hn::Abs(x), splat(10.0f));
  const auto [exponent, fraction] = exp_parts(size * splat(-2));
  const Vector scale = power_of_two(exponent);
  const Vector one_less = hn::NegMulAdd(fraction, scale, splat(1) - scale);  // 1 - exp(-2|x|), without cancellation
  return hn::CopySignToAbs(one_less / hn::MulAdd(fraction, scale, splat(1) + scale), x);
}

HWY_INLINE Vector log(Vector x) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto denormal = hn::Lt(x, splat(std::numeric_limits<float>::min()));
  const IntVector bits = hn::BitCast(kInts, hn::IfThenElse(denormal, x * splat(0x1p23f), x));
  const IntVector exponent = hn::ShiftRight<23>(bits - hn::BitCast(kInts, splat(0.707106769f)));
  const Vector f = hn::BitCast(kFloats, bits - hn::ShiftLeft<23>(exponent)) - splat(1);  // From -0.293 to 0.415.
  const Vector n = hn::ConvertTo(kFloats, exponent) - hn::IfThenElseZero(denormal, splat(23));
  const Vector p = polynomial(f, -0.499999881f, 0.333333254f, -0.250016004f, 0.20002f, -0.166087627f, 0.141812176f,
                              -0.13244687f, 0.129085198f, -0.0762289912f);
  const Vector y = hn::MulAdd(n, splat(kLn2High), hn::MulAdd(p, f * f, n * splat(kLn2Low)) + f);
  const Vector at_edge = hn::IfThenElse(hn::Eq(x, zero()), splat(-kInfinity), splat(std::nanf("")));
  return hn::IfThenElse(hn::Gt(x, zero()), hn::IfThenElse(hn::Eq(x, splat(kInfinity)), x, y), at_edge);
}

HWY_INLINE Vector erf(Vector x) {
  const Vector size = at_most(hn::Abs(x), splat(4.0f));
  const Vector p = polynomial(size * size, 0.128379166f, -0.376126289f, 0.112836182f, -0.026855126f, 0.00519073382f,
                              -0.000803076138f, 7.92036808e-05f);
  // From 1 to 4, the fit is to log2(1 - erf).
  const Vector power = polynomial(size - splat(1), -2.66841674f, -3.80722141f, -1.2164017f, -0.059698768f,
                                  0.0139460135f, -0.00237668632f, 0.000195466302f);
  const auto [exponent, fraction] = exp_parts(power * splat(0.693147182f));
  const Vector scale = power_of_two(exponent);
  const Vector far = splat(1) - hn::MulAdd(fraction, scale, scale);
  return hn::CopySignToAbs(hn::IfThenElse(hn::Ge(size, splat(1)), far, hn::MulAdd(p, size, size)), x);
}

/// sin(x + quarter_turns * pi / 2), for no turn or one.
HWY_INLINE Vector sine(Vector x, int quarter_turns) {
  const Vector size = hn::Abs(x);
  const Vector rounded = hn::MulAdd(size, splat(0.636619747f), splat(kRounder));
  const Vector n = rounded - splat(kRounder);
  Vector r = hn::NegMulAdd(n, splat(0x1.921fb4p0f), size);  // pi / 2, in three parts
  r = hn::NegMulAdd(n, splat(0x1.4442d0p-24f), r);
  r = hn::NegMulAdd(n, splat(0x1.846989p-48f), r);
  const Vector square = r * r;  // |r| <= pi / 4
  const Vector odd = hn::MulAdd(polynomial(square, -0.166666538f, 0.00833210163f, -0.000195067973f), square * r, r);
  const Vector even = polynomial(square, 1.0f, -0.5f, 0.0416666456f, -0.00138873013f, 2.44306648e-05f);
  const IntVector quadrant = hn::BitCast(kInts, rounded) + hn::Set(kInts, quarter_turns);
  Vector y = hn::IfThenElse(hn::RebindMask(kFloats, hn::TestBit(quadrant, hn::Set(kInts, 1))), even, odd);
  const Vector sign = hn::Xor(hn::BitCast(kFloats, hn::ShiftLeft<30>(quadrant)), quarter_turns == 0 ? x : zero());
  y = hn::Xor(y, hn::And(sign, splat(-0.0f)));

  // The reduction needs fused products, and even then runs out of bits.
  constexpr float kLimit = HWY_NATIVE_FMA ? 30000.0f : 0.78f;
  if (HWY_LIKELY(hn::AllFalse(kFloats, hn::Gt(size, splat(kLimit))))) return y;
  float arguments[kLanes], results[kLanes];
  store(x, arguments);
  store(y, results);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (std::abs(arguments[i]) > kLimit)
      results[i] = quarter_turns == 0 ? std::sin(arguments[i]) : std::cos(arguments[i]);
  }
  return load(results);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
