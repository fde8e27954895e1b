// The error function and the normal distribution, to the standard of math-inl.h.
#if defined(BACKFLOW_KERNELS_ERF_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_ERF_INL_H
#undef BACKFLOW_KERNELS_ERF_INL_H
#else
#define BACKFLOW_KERNELS_ERF_INL_H
#endif

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// The tail of the normal distribution beyond s, over exp(-s^2 / 2). It holds from 0 to 14.5, or to 39 for doubles.
HWY_INLINE Bundle<float> tail_ratio(const Bundle<float>& s) {
  Bundle<float> t = each([](Vector v) HWY_ATTR { return splat(1) / hn::MulAdd(v, splat(0.3f), splat(1)); }, s);
  Bundle<float> p = polynomial(t, 0.119632006f, 0.120712169f, 0.100175723f, 0.12769258f, -0.0520356968f, 0.20455876f,
                               -0.156159684f, 0.0354240499f);
  return each([](Vector u, Vector q) HWY_ATTR { return u * q; }, t, p);
}
HWY_INLINE Bundle<double> tail_ratio(const Bundle<double>& s) {
  using V = VectorOf<double>;
  Bundle<double> t = each([](V v) HWY_ATTR { return like(v, 1) / (v + like(v, 4)); }, s);
  Bundle<double> p =
      polynomial(each([](V v, V u) HWY_ATTR { return hn::MulSub(v + v, u, like(v, 1)); }, s, t), 0.7552851304157515,
                 -0.6078966419718921, 0.38713740074221453, -0.18652185795965726, 0.06039657489093656,
                 -0.007540188966726791, -0.003479692367393595, 0.0016308184575887011, 0.00013334431240964574,
                 -0.000231094935169459, -1.9082584797734333e-06, 3.5144686053003464e-05, 7.166663245221031e-07,
                 -5.9201733230161025e-06, -6.296965605815823e-07, 1.0215540371961016e-06, 2.7180452962592834e-07,
                 -1.549649174224745e-07, -8.540841815685125e-08, 1.3280797787310328e-08, 1.961961086135556e-08,
                 1.91827702037334e-09, -2.5220994578780736e-09, -7.262419810409579e-10);
  return each([](V u, V q) HWY_ATTR { return u * q; }, t, p);
}

/// Only within 9 ulp.
template <class T>
HWY_INLINE Bundle<T> normal_cdf(const Bundle<T>& x) {
  using V = VectorOf<T>;
  Bundle<T> size = each([](V v) HWY_ATTR { return at_most(hn::Abs(v), splat_either<T>(14.5f, 39)); }, x);
  Bundle<T> bell = exp_of_negative(each([](V s) HWY_ATTR { return s * s * like(s, -0.5); }, size));
  const auto finish = [](V v, V s, V ratio, V e) HWY_ATTR {
    // The exponential magnifies what the square lost to rounding. Only a fused product can find that.
    const V lost = hn::MulSub(s, s, s * s);
    const V tail = hn::MulAdd(lost * like(v, -0.5), ratio, ratio) * e;
    return hn::IfThenElse(hn::Lt(v, zero<T>()), tail, like(v, 1) - tail);
  };
  return each(finish, x, size, tail_ratio(size), bell);
}

/// erf(s) from 1 up.
HWY_INLINE Bundle<float> far_erf(const Bundle<float>& s) {
  // The fit is to log2(1 - erf), up to 4.
  Bundle<float> power =
      polynomial(each([](Vector v) HWY_ATTR { return at_most(v, splat(4)) - splat(1); }, s), -2.66841674f, -3.80722141f,
                 -1.2164017f, -0.059698768f, 0.0139460135f, -0.00237668632f, 0.000195466302f);
  Bundle<float> rounded = each([](Vector v) HWY_ATTR { return v + rounder<float>(); }, power);
  Bundle<float> rest = polynomial(
      each([](Vector v, Vector shifted) HWY_ATTR { return v - (shifted - rounder<float>()); }, power, rounded),
      1.00000012f, 0.693147242f, 0.240219161f, 0.0555008575f, 0.00968530681f, 0.00135206815f);  // 2^f for |f| <= 1/2
  const auto subtract = [](Vector factor, Vector shifted)
                            HWY_ATTR { return hn::NegMulAdd(factor, power_of_two<float>(bits_of(shifted)), splat(1)); };
  return each(subtract, rest, rounded);
}
HWY_INLINE Bundle<double> far_erf(const Bundle<double>& s) {
  using V = VectorOf<double>;
  Bundle<double> bounded = each([](V v) HWY_ATTR { return at_most(v, like(v, 6)); }, s);
  Bundle<double> ratio = tail_ratio(each([](V v) HWY_ATTR { return v * like(v, std::numbers::sqrt2); }, bounded));
  Bundle<double> bell = exp_of_negative(each([](V v) HWY_ATTR { return hn::Neg(v * v); }, bounded));
  return each([](V r, V e) HWY_ATTR { return hn::NegMulAdd(r + r, e, like(r, 1)); }, ratio, bell);
}

template <class T>
HWY_INLINE Bundle<T> erf(const Bundle<T>& x) {
  using V = VectorOf<T>;
  Bundle<T> size = each([](V v) HWY_ATTR { return hn::Abs(v); }, x), far = far_erf(size);
  Bundle<T> square = each([](V s) HWY_ATTR { return s * s; }, size), near{};  // erf(x) / x - 1, below 1
  if constexpr (kIsSingle<T>) {
    near = polynomial(square, 0.128379166f, -0.376126289f, 0.112836182f, -0.026855126f, 0.00519073382f,
                      -0.000803076138f, 7.92036808e-05f);
  } else {
    near = polynomial(square, 0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
                      0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
                      1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
  }
  const auto choose = [](V v, V s, V p, V tail) HWY_ATTR {
    return hn::CopySignToAbs(hn::IfThenElse(hn::Ge(s, like(v, 1)), tail, hn::MulAdd(p, s, s)), v);
  };
  return each(choose, x, size, near, far);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
