// Trigonometric and hyperbolic functions and their inverses, to the standard of math-inl.h.
#if defined(BACKFLOW_KERNELS_TRIGONOMETRY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_TRIGONOMETRY_INL_H
#undef BACKFLOW_KERNELS_TRIGONOMETRY_INL_H
#else
#define BACKFLOW_KERNELS_TRIGONOMETRY_INL_H
#endif

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// |x| = quadrant * pi / 2 + r, where |r| <= pi / 4. Only the low bits of the quadrant count.
template <class T>
struct Angle {
  BitsOf<T> quadrant;
  VectorOf<T> sine, cosine;  ///< Of r.
};

template <class V>
HWY_INLINE Angle<LaneOf<V>> reduce_angle(V x) {
  using T = LaneOf<V>;
  const V size = hn::Abs(x);
  const V rounded = hn::MulAdd(size, like(x, 2 * std::numbers::inv_pi), rounder<T>());
  const V n = rounded - rounder<T>();
  V r = hn::NegMulAdd(n, splat_either<T>(0x1.921fb4p0f, 0x1.921fb54442d18p0), size);  // pi / 2, in three parts
  r = hn::NegMulAdd(n, splat_either<T>(0x1.4442d0p-24f, 0x1.1a62633145c07p-54), r);
  r = hn::NegMulAdd(n, splat_either<T>(0x1.846989p-48f, -0x1.f1976b7ed8fbcp-110), r);
  const V square = r * r;
  if constexpr (kIsSingle<T>) {
    const V odd = polynomial(square, -0.166666538f, 0.00833210163f, -0.000195067973f);
    return {bits_of(rounded), hn::MulAdd(odd, square * r, r),
            polynomial(square, 1.0f, -0.5f, 0.0416666456f, -0.00138873013f, 2.44306648e-05f)};
  } else {
    const V odd = polynomial(square, -0.16666666666666666, 0.008333333333330925, -0.00019841269836722418,
                             2.755731608381636e-06, -2.5051127944014188e-08, 1.5917848524808262e-10);
    return {bits_of(rounded), hn::MulAdd(odd, square * r, r),
            polynomial(square, 1.0, -0.5, 0.041666666666666664, -0.0013888888888887382, 2.480158729874307e-05,
                       -2.7557317260008837e-07, 2.0876143827993133e-09, -1.1382456778061306e-11)};
  }
}

/// The reduction needs fused products, and even then runs out of bits.
template <class V>
HWY_INLINE auto is_beyond_reduction(V x) {
  return hn::Gt(hn::Abs(x), HWY_NATIVE_FMA ? splat_either<LaneOf<V>>(30000, 1e9) : like(x, 0.78));
}

/// sin(x + kQuarterTurns * pi / 2), for no turn or one.
template <int kQuarterTurns, class V>
HWY_INLINE V sine(V x) {
  using T = LaneOf<V>;
  Angle<T> angle = reduce_angle(x);
  const BitsOf<T> quadrant = angle.quadrant + splat<hwy::MakeUnsigned<T>>(kQuarterTurns);
  const V second_half = hn::BitCast(Tag<T>(), hn::ShiftLeft<8 * sizeof(T) - 2>(quadrant));
  const V sign = hn::And(kQuarterTurns == 0 ? hn::Xor(second_half, x) : second_half, like(x, -0.0));
  const V y = hn::Xor(hn::IfThenElse(is_odd<T>(quadrant), angle.cosine, angle.sine), sign);
  return except_where(is_beyond_reduction(x), y, [](T v) { return kQuarterTurns == 0 ? std::sin(v) : std::cos(v); }, x);
}

/// Only within 4 ulp.
template <class V>
HWY_INLINE V tan(V x) {
  using T = LaneOf<V>;
  Angle<T> angle = reduce_angle(x);
  const auto is_steep = is_odd<T>(angle.quadrant);
  const V y =
      hn::IfThenElse(is_steep, hn::Neg(angle.cosine), angle.sine) / hn::IfThenElse(is_steep, angle.sine, angle.cosine);
  return except_where(
      is_beyond_reduction(x), hn::Xor(y, hn::And(x, like(x, -0.0))), [](T v) { return std::tan(v); }, x);
}

/// turns * pi / 4 + rest, for up to four turns.
template <class V>
HWY_INLINE V add_eighths(V turns, V rest) {
  using T = LaneOf<V>;
  const V low = hn::MulAdd(turns, splat_either<T>(-2.18556941e-8f, 3.061616997868383e-17), rest);
  return hn::MulAdd(turns, like(rest, std::numbers::pi / 4), low);
}

template <class V>
HWY_INLINE V atan(V x) {
  const V size = hn::Abs(x), one = like(x, 1);
  const auto is_far = hn::Gt(size, like(x, std::numbers::sqrt2 + 1));
  const auto is_near = hn::Lt(size, like(x, std::numbers::sqrt2 - 1));
  // The tangent of what is left after no eighth of a turn, one or two.
  const V t = hn::IfThenElse(is_far, hn::Neg(one), size - hn::IfThenZeroElse(is_near, one)) /
              hn::IfThenElse(is_far, size, one + hn::IfThenZeroElse(is_near, size));
  const V square = t * t;
  V p = square;
  if constexpr (kIsSingle<LaneOf<V>>) {
    p = polynomial(square, -0.333333318f, 0.199995392f, -0.142639123f, 0.107432634f, -0.0645037735f);
  } else {
    p = polynomial(square, -0.3333333333333333, 0.1999999999999549, -0.1428571428466014, 0.11111111014741562,
                   -0.09090904557214267, 0.0769218270524632, -0.06664504610032648, 0.05858089538610203,
                   -0.05085139148706638, 0.03922268882347632, -0.0191659065063043);
  }
  const V turns = hn::IfThenZeroElse(is_near, one) + hn::IfThenElseZero(is_far, one);
  return hn::CopySign(add_eighths(turns, hn::MulAdd(p, square * t, t)), x);
}

/// asin(|x|) up to 1/2, and beyond that acos(|x|), which is 2 asin(sqrt((1 - |x|) / 2)).
template <class V>
HWY_INLINE V smaller_arc(V x) {
  const V size = hn::Abs(x), half = like(x, 0.5);
  const auto is_far = hn::Gt(size, half);
  const V square = hn::IfThenElse(is_far, hn::NegMulAdd(size, half, half), size * size);
  const V s = hn::IfThenElse(is_far, hn::Sqrt(square * like(x, 4)), size);
  V p = square;
  if constexpr (kIsSingle<LaneOf<V>>) {
    p = polynomial(square, 0.166666663f, 0.0750009454f, 0.0445994015f, 0.0311006627f, 0.0171492384f, 0.0336908472f);
  } else {
    p = polynomial(square, 0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247,
                   0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906,
                   0.01032281435018578, 0.005457506718640358, 0.01740087944269402, -0.014851887071247204,
                   0.028757851367421566);
  }
  return hn::MulAdd(p, square * s, s);
}

template <class V>
HWY_INLINE V asin(V x) {
  const V arc = smaller_arc(x);
  return hn::CopySign(hn::IfThenElse(hn::Gt(hn::Abs(x), like(x, 0.5)), add_eighths(like(x, 2), hn::Neg(arc)), arc), x);
}

template <class V>
HWY_INLINE V acos(V x) {
  const V arc = hn::CopySign(smaller_arc(x), x);
  const auto is_far = hn::Gt(hn::Abs(x), like(x, 0.5));
  const V turns = hn::IfThenElse(is_far, hn::IfThenElseZero(hn::Lt(x, like(x, 0)), like(x, 4)), like(x, 2));
  return add_eighths(turns, hn::IfThenElse(is_far, arc, hn::Neg(arc)));
}

/// Where exp(|x|) may overflow although its half does not.
template <class V>
HWY_INLINE auto is_near_overflow(V x) {
  return hn::Gt(hn::Abs(x), splat_either<LaneOf<V>>(88, 709));
}

template <class T>
HWY_INLINE Bundle<T> sinh(const Bundle<T>& x) {
  using V = VectorOf<T>;
  const auto finish = [](V v, V e) HWY_ATTR {
    // e + e / (e + 1), in a form that for small e rounds only a correction.
    const V share = e / (e + like(v, 1));
    const V twice = hn::IfThenElse(hn::Lt(e, like(v, 1)), hn::NegMulAdd(e, share, e + e), e + share);
    return except_where(
        is_near_overflow(v), hn::CopySign(twice * like(v, 0.5), v), [](T u) { return std::sinh(u); }, v);
  };
  return each(finish, x, expm1(each([](V v) HWY_ATTR { return hn::Abs(v); }, x)));
}

template <class T>
HWY_INLINE Bundle<T> cosh(const Bundle<T>& x) {
  using V = VectorOf<T>;
  const auto finish = [](V v, V e) HWY_ATTR {
    const V half = like(v, 0.5);
    return except_where(is_near_overflow(v), hn::MulAdd(e, half, half / e), [](T u) { return std::cosh(u); }, v);
  };
  return each(finish, x, exp(each([](V v) HWY_ATTR { return hn::Abs(v); }, x)));
}

/// log(1 + x), for a finite x that is not negative. The second term gives back what the sum rounded away.
template <class V>
HWY_INLINE V log1p(V x) {
  const V sum = x + like(x, 1);
  return log(sum) + (x - (sum - like(x, 1))) / sum;
}

template <class V>
HWY_INLINE V asinh(V x) {
  const V size = hn::Abs(x), one = like(x, 1);
  const V y = log1p(size + size * size / (one + hn::Sqrt(hn::MulAdd(size, size, one))));
  const auto square_may_overflow = hn::Gt(size, like(x, 1e18));
  return except_where(square_may_overflow, hn::CopySign(y, x), [](LaneOf<V> v) { return std::asinh(v); }, x);
}

template <class V>
HWY_INLINE V acosh(V x) {
  const V t = x - like(x, 1), y = log1p(t + hn::Sqrt(hn::MulAdd(t, t, t + t)));
  const auto is_outside = hn::Or(hn::Lt(x, like(x, 1)), hn::Gt(x, like(x, 1e18)));
  return except_where(is_outside, y, [](LaneOf<V> v) { return std::acosh(v); }, x);
}

template <class V>
HWY_INLINE V atanh(V x) {
  const V size = hn::Abs(x), twice = size + size, one = like(x, 1);
  const V y = log1p(hn::MulAdd(twice, size / (one - size), twice)) * like(x, 0.5);
  return except_where(hn::Ge(size, one), hn::CopySign(y, x), [](LaneOf<V> v) { return std::atanh(v); }, x);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
