// x to the power of y, to the standard of math-inl.h.
#if defined(BACKFLOW_KERNELS_POWER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_POWER_INL_H
#undef BACKFLOW_KERNELS_POWER_INL_H
#else
#define BACKFLOW_KERNELS_POWER_INL_H
#endif

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

template <class V>
HWY_INLINE auto is_whole(V x) {
  return hn::Eq(nearest_even(x), x);
}

/// Where a power such as 3^6 or 6.25^0.5 may have no rounding error. It must then have none, or a cast of it is one
/// short.
template <class V>
HWY_INLINE auto may_be_exact(V size, V exponent) {
  using T = LaneOf<V>;
  const V shortened =
      hn::BitCast(Tag<T>(), hn::ShiftLeft<kFractionBits<T> - 13>(hn::ShiftRight<kFractionBits<T> - 13>(bits_of(size))));
  const auto is_round = hn::AndNot(hn::Eq(size, like(size, 1)), hn::Or(is_whole(size), hn::Eq(shortened, size)));
  return hn::And(is_round, is_whole(exponent * like(size, 32)));
}

/// exp(y log x), with the logarithm in two parts so that y does not magnify its rounding. That needs fused products.
template <class T>
HWY_INLINE Bundle<T> general_power(const Bundle<T>& x, const Bundle<T>& y) {
  using V = VectorOf<T>;
  Bundle<T> high{}, low{}, doubt{};
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i) {
    LogParts<V> parts = log_parts(hn::Abs(x.v[i]));
    const V f = parts.f, two = like(f, 2), inverse = two / (f + two);
    const V s = f * inverse, square = s * s * like(f, 0.25);  // Twice the s of log_of_parts().
    const V s_lost = hn::NegMulAdd(s * like(f, 0.5), f, f - s) * inverse;
    const V series = atanh_series(square) * square * (s * like(f, 0.5));
    const V whole = parts.n * ln2_high<T>(), small = hn::MulAdd(parts.n, ln2_low<T>(), series);
    const V first = whole + s, sum = first + small;
    const V sum_lost = ((whole - first) + s) + ((first - sum) + small) + hn::MulAdd(s_lost, square, s_lost);
    high.v[i] = y.v[i] * sum;
    low.v[i] = hn::MulAdd(y.v[i], sum_lost, hn::MulSub(y.v[i], sum, high.v[i]));
    doubt.v[i] = y.v[i] * series;  // Its rounding is all that is left.
  }
  const auto finish = [](V base, V exponent, V power, V rest, V e, V error) HWY_ATTR {
    using Limits = std::numeric_limits<T>;
    const V size = hn::Abs(base), half = exponent * like(e, 0.5);
    const auto is_normal = hn::And(hn::Ge(size, splat<T>(Limits::min())), hn::Le(size, splat<T>(Limits::max())));
    const auto is_real = hn::Or(hn::Gt(base, zero<T>()), is_whole(exponent));
    const auto is_tame =
        hn::And(hn::Lt(hn::Abs(power), splat_either<T>(87, 708)), hn::Lt(hn::Abs(error), like(e, 0.125)));
    const auto is_sure = hn::And(hn::And(is_normal, is_real), HWY_NATIVE_FMA ? is_tame : hn::FirstN(Tag<T>(), 0));
    const V result = hn::CopySignToAbs(hn::MulAdd(e, rest, e), hn::IfThenZeroElse(is_whole(half), base));
    return except_where(
        hn::Or(hn::Not(is_sure), may_be_exact(size, exponent)), result, [](T a, T b) { return std::pow(a, b); }, base,
        exponent);
  };
  return each(finish, x, y, high, low, exp(high), doubt);
}

/// Models square and cube with Pow, and their gradients go on down to 0. Those are products, whatever their neighbours.
template <class T>
HWY_INLINE Bundle<T> pow(const Bundle<T>& x, const Bundle<T>& y) {
  using V = VectorOf<T>;
  const auto is_product = [](V exponent) HWY_ATTR {
    const auto is = [&](double n) HWY_ATTR { return hn::Eq(exponent, like(exponent, n)); };
    return hn::Or(hn::Or(is(0), is(1)), hn::Or(is(2), is(3)));
  };
  const auto multiply = [](V base, V exponent) HWY_ATTR {
    const auto factor = [&](double n)
                            HWY_ATTR { return hn::IfThenElse(hn::Ge(exponent, like(base, n)), base, like(base, 1)); };
    return factor(1) * factor(2) * factor(3);
  };
  const auto holds_for_all = [&](const auto& test) HWY_ATTR {
    auto all = test(y.v[0]);
    BACKFLOW_UNROLL
    for (int i = 1; i < kBundleSize; ++i) all = hn::And(all, test(y.v[i]));
    return hn::AllTrue(Tag<T>(), all);
  };
  if (holds_for_all([](V e) HWY_ATTR { return hn::Eq(e, like(e, 2)); }))
    return each([](V v) HWY_ATTR { return v * v; }, x);
  Bundle<T> products = each(multiply, x, y);
  if (holds_for_all(is_product)) return products;
  Bundle<T> bases = each([&](V v, V e) HWY_ATTR { return hn::IfThenElse(is_product(e), like(v, 1), v); }, x, y);
  return each([&](V e, V product, V other) HWY_ATTR { return hn::IfThenElse(is_product(e), product, other); }, y,
              products, general_power(bases, y));
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
