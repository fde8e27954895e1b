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

/// Vectors that go through each step of a function together. One alone would leave the processor waiting on a long
/// chain of dependent operations. Variables of this type are never const, which makes g++ 12 keep them in memory.
constexpr int kBundleSize = kIsEmulated ? 1 : 4;
constexpr int64_t kBundleLanes = kBundleSize * kLanes;
struct Bundle {
  Vector v[kBundleSize];
};

template <class F, class... Bundles>
HWY_INLINE Bundle each(const F& f, const Bundles&... x) {
  Bundle y{};
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i) y.v[i] = f(x.v[i]...);
  return y;
}

/// Up to `count` floats, then zeros.
HWY_INLINE Bundle load_bundle(const float* from, int64_t count) {
  Bundle x{};
  if (HWY_LIKELY(count >= kBundleLanes)) {
    BACKFLOW_UNROLL
    for (int i = 0; i < kBundleSize; ++i) x.v[i] = load(from + i * kLanes);
    return x;
  }
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i, count -= kLanes)
    x.v[i] = count > 0 ? load_up_to(from + i * kLanes, count) : zero();
  return x;
}

HWY_INLINE void store_bundle(const Bundle& y, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kBundleLanes)) {
    BACKFLOW_UNROLL
    for (int i = 0; i < kBundleSize; ++i) store(y.v[i], to + i * kLanes);
    return;
  }
  float staged[kBundleLanes];
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i) store(y.v[i], staged + i * kLanes);
  copy_floats(count, staged, to);
}

template <Bundle (*kFunction)(const Bundle&)>
BACKFLOW_KERNEL void map_bundles(int64_t count, const float* x, float* y) {
  for (int64_t i = 0; i < count; i += kBundleLanes)
    store_bundle(kFunction(load_bundle(x + i, count - i)), y + i, count - i);
}

/// Coefficients go from the constant up.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

template <class... Rest>
HWY_INLINE Bundle polynomial(const Bundle& x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return each([first]() HWY_ATTR { return splat(first); });
  } else {
    return each([first](Vector p, Vector v) HWY_ATTR { return hn::MulAdd(p, v, splat(first)); }, polynomial(x, rest...),
                x);
  }
}

/// Adding this to a small float rounds it to an integer, which then lies in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
// The first part has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860677e-6f;

/// exp(x) = 2^n * (1 + fraction), where `rounded` is n + kRounder.
struct ExpParts {
  Bundle rounded, fraction;
};

HWY_INLINE ExpParts exp_parts(const Bundle& x) {
  Bundle rounded = each([](Vector v) HWY_ATTR { return hn::MulAdd(v, splat(1.44269502f), splat(kRounder)); }, x);
  const auto reduce = [](Vector v, Vector shifted) HWY_ATTR {
    const Vector n = shifted - splat(kRounder);
    return hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), v));
  };
  Bundle r = each(reduce, x, rounded);  // |r| <= ln(2) / 2
  Bundle p = polynomial(r, 0.49999997f, 0.166665465f, 0.0416674353f, 0.00836625881f, 0.00138706458f);
  return {rounded, each([](Vector q, Vector v) HWY_ATTR { return hn::MulAdd(q, v * v, v); }, p, r)};
}

/// 2^(n + offset), for exponents from -126 to 127. Only the low bits of n count.
HWY_INLINE Vector power_of_two(IntVector n, int offset = 0) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(n + hn::Set(kInts, 127 + offset)));
}

/// Zero in the lanes where exp(x) is. They are kept from the multiplier, where an underflow is slow.
HWY_INLINE Vector unless_vanishing(Vector x, Vector value) {
  return hn::IfThenZeroElse(hn::Lt(x, splat(-104.0f)), value);
}

/// exp(x) where x is not above zero.
HWY_INLINE Bundle exp_of_negative(const Bundle& x) {
  ExpParts parts = exp_parts(each([](Vector v) HWY_ATTR { return at_least(v, splat(-105.0f)); }, x));
  const auto finish = [](Vector v, Vector rounded, Vector fraction) HWY_ATTR {
    const Vector raised = unless_vanishing(v, power_of_two(hn::BitCast(kInts, rounded), 64));  // Never denormal.
    return hn::MulAdd(fraction, raised, raised) * splat(0x1p-64f);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

HWY_INLINE Bundle exp(const Bundle& x) {
  ExpParts parts =
      exp_parts(each([](Vector v) HWY_ATTR { return at_least(at_most(v, splat(89.0f)), splat(-105.0f)); }, x));
  const auto finish = [](Vector v, Vector rounded, Vector fraction) HWY_ATTR {
    // Two factors reach both the denormals and infinity.
    const IntVector n = hn::BitCast(kInts, rounded), half = hn::ShiftRight<1>(n);
    const Vector root = unless_vanishing(v, power_of_two(half));
    return hn::MulAdd(fraction, root, root) * power_of_two(n - half);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

HWY_INLINE Vector saturate(Vector x, Vector bound) { return at_most(at_least(x, hn::Neg(bound)), bound); }

HWY_INLINE Bundle expm1(const Bundle& x) {
  ExpParts parts =
      exp_parts(each([](Vector v) HWY_ATTR { return at_least(at_most(v, splat(89.0f)), splat(-20.0f)); }, x));
  const auto finish = [](Vector v, Vector rounded, Vector fraction) HWY_ATTR {
    const Vector half = power_of_two(hn::BitCast(kInts, rounded), -1);  // The whole may be 2^128.
    const Vector y = hn::MulAdd(fraction, half, half - splat(0.5f)) * splat(2);
    return hn::IfThenElse(hn::Lt(hn::Abs(v), splat(0x1p-25f)), v, y);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

HWY_INLINE Vector softsign(Vector x) {
  const Vector finite = saturate(x, splat(1e30f));
  return finite / (hn::Abs(finite) + splat(1));
}

/// Only within 8 ulp. The tail beyond s is exp(-s^2 / 2) * t * p(t), where t = 1 / (1 + 0.3 s), up to s = 14.5.
HWY_INLINE Bundle normal_cdf(const Bundle& x) {
  Bundle size = each([](Vector v) HWY_ATTR { return at_most(hn::Abs(v), splat(14.5f)); }, x);
  Bundle t = each([](Vector s) HWY_ATTR { return splat(1) / hn::MulAdd(s, splat(0.3f), splat(1)); }, size);
  Bundle p = polynomial(t, 0.119632006f, 0.120712169f, 0.100175723f, 0.12769258f, -0.0520356968f, 0.20455876f,
                        -0.156159684f, 0.0354240499f);
  Bundle bell = exp_of_negative(each([](Vector s) HWY_ATTR { return s * s * splat(-0.5f); }, size));
  const auto finish = [](Vector v, Vector s, Vector u, Vector q, Vector e) HWY_ATTR {
    // The exponential magnifies what the square lost to rounding. Only a fused product can find that.
    const Vector lost = hn::MulSub(s, s, s * s), ratio = u * q;
    const Vector tail = hn::MulAdd(lost * splat(-0.5f), ratio, ratio) * e;
    return hn::IfThenElse(hn::Lt(v, zero()), tail, splat(1) - tail);
  };
  return each(finish, x, size, t, p, bell);
}

HWY_INLINE Bundle sigmoid(const Bundle& x) {
  // Near 1 the small remainder is computed first, because the gradient magnifies every ulp of error there.
  const auto finish = [](Vector v, Vector e) HWY_ATTR {
    const Vector remainder = e / (e + splat(1));
    return hn::IfThenElse(hn::Lt(v, zero()), remainder, splat(1) - remainder);
  };
  return each(finish, x, exp_of_negative(each([](Vector v) HWY_ATTR { return hn::Or(v, splat(-0.0f)); }, x)));
}

HWY_INLINE Bundle tanh(const Bundle& x) {
  ExpParts parts = exp_parts(each([](Vector v) HWY_ATTR { return at_most(hn::Abs(v), splat(10.0f)) * splat(-2); }, x));
  const auto finish = [](Vector v, Vector rounded, Vector fraction) HWY_ATTR {
    const Vector scale = power_of_two(hn::BitCast(kInts, rounded));
    const Vector one_less = hn::NegMulAdd(fraction, scale, splat(1) - scale);  // 1 - exp(-2|x|), without cancellation
    const Vector e = hn::MulAdd(fraction, scale, scale);
    const auto is_near_one = hn::Lt(scale, splat(0.3f));  // As in sigmoid().
    const Vector ratio = hn::IfThenElse(is_near_one, e + e, one_less) / hn::MulAdd(fraction, scale, splat(1) + scale);
    return hn::CopySignToAbs(hn::IfThenElse(is_near_one, splat(1) - ratio, ratio), v);
  };
  return each(finish, x, parts.rounded, parts.fraction);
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

HWY_INLINE Bundle erf(const Bundle& x) {
  Bundle size = each([](Vector v) HWY_ATTR { return at_most(hn::Abs(v), splat(4.0f)); }, x);
  // From 1 to 4 the fit is to log2(1 - erf), and below 1 to erf(x) / x - 1.
  Bundle power = polynomial(each([](Vector s) HWY_ATTR { return s - splat(1); }, size), -2.66841674f, -3.80722141f,
                            -1.2164017f, -0.059698768f, 0.0139460135f, -0.00237668632f, 0.000195466302f);
  Bundle rounded = each([](Vector v) HWY_ATTR { return v + splat(kRounder); }, power);
  Bundle rest = polynomial(
      each([](Vector v, Vector shifted) HWY_ATTR { return v - (shifted - splat(kRounder)); }, power, rounded),
      1.00000012f, 0.693147242f, 0.240219161f, 0.0555008575f, 0.00968530681f, 0.00135206815f);  // 2^f for |f| <= 1/2
  const auto subtract = [](Vector factor, Vector shifted) HWY_ATTR {
    return hn::NegMulAdd(factor, power_of_two(hn::BitCast(kInts, shifted)), splat(1));
  };
  Bundle far = each(subtract, rest, rounded);
  Bundle near = polynomial(each([](Vector s) HWY_ATTR { return s * s; }, size), 0.128379166f, -0.376126289f,
                           0.112836182f, -0.026855126f, 0.00519073382f, -0.000803076138f, 7.92036808e-05f);
  const auto choose = [](Vector v, Vector s, Vector p, Vector tail) HWY_ATTR {
    return hn::CopySignToAbs(hn::IfThenElse(hn::Ge(s, splat(1)), tail, hn::MulAdd(p, s, s)), v);
  };
  return each(choose, x, size, near, far);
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
