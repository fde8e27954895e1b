// Exponentials and logarithms of floats and doubles, within 3 ulp over the whole range, and what is made of them. The
// polynomials are minimax or Chebyshev fits on the stated intervals.
#if defined(BACKFLOW_KERNELS_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_MATH_INL_H
#undef BACKFLOW_KERNELS_MATH_INL_H
#else
#define BACKFLOW_KERNELS_MATH_INL_H
#endif

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

template <class T>
constexpr bool kIsSingle = std::is_same_v<T, float>;

/// A constant that depends on the precision.
template <class T>
HWY_INLINE VectorOf<T> splat_either(float single, double twice) {
  return splat<T>(kIsSingle<T> ? single : static_cast<T>(twice));
}

template <class T>
using BitsOf = VectorOf<hwy::MakeUnsigned<T>>;

template <class V>
HWY_INLINE BitsOf<LaneOf<V>> bits_of(V x) {
  return hn::BitCast(Tag<hwy::MakeUnsigned<LaneOf<V>>>(), x);
}

template <class T>
HWY_INLINE auto is_odd(BitsOf<T> n) {
  return hn::RebindMask(Tag<T>(), hn::TestBit(n, splat<hwy::MakeUnsigned<T>>(1)));
}

/// `y`, but with `exact(x...)` in the lanes of the mask. It is for arguments that a vector formula cannot take.
template <class V, class Mask, class Exact, class... Arguments>
HWY_INLINE V except_where(Mask mask, V y, const Exact& exact, Arguments... x) {
  using T = LaneOf<V>;
  if (HWY_LIKELY(hn::AllFalse(Tag<T>(), mask))) return y;
  const auto spill = [](V v) HWY_ATTR {
    std::array<T, kLanesOf<T>> lanes;
    store(v, lanes.data());
    return lanes;
  };
  auto results = spill(y);
  const auto mend = [&](const auto& is_chosen, const auto&... arguments) HWY_ATTR {
    for (int64_t i = 0; i < kLanesOf<T>; ++i) {
      if (is_chosen[i] != 0) results[i] = exact(arguments[i]...);
    }
  };
  mend(spill(hn::IfThenElseZero(mask, like(y, 1))), spill(x)...);
  return load(results.data());
}

template <class T>
constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

/// Vectors that go through each step of a function together. One alone would leave the processor waiting on a long
/// chain of dependent operations. Variables of this type are never const, which makes g++ 12 keep them in memory.
constexpr int kBundleSize = kIsEmulated ? 1 : 4;
template <class T>
struct Bundle {
  static constexpr int64_t kElements = kBundleSize * kLanesOf<T>;
  VectorOf<T> v[kBundleSize];
};

template <class F, class T, class... Others>
HWY_INLINE Bundle<T> each(const F& f, const Bundle<T>& x, const Others&... others) {
  Bundle<T> y{};
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i) y.v[i] = f(x.v[i], others.v[i]...);
  return y;
}

/// Up to `count` elements, then zeros.
template <class T>
HWY_INLINE Bundle<T> load_bundle(const T* from, int64_t count) {
  Bundle<T> x{};
  if (HWY_LIKELY(count >= Bundle<T>::kElements)) {
    BACKFLOW_UNROLL
    for (int i = 0; i < kBundleSize; ++i) x.v[i] = load(from + i * kLanesOf<T>);
    return x;
  }
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i, count -= kLanesOf<T>)
    x.v[i] = count > 0 ? load_up_to(from + i * kLanesOf<T>, count) : zero<T>();
  return x;
}

template <class T>
HWY_INLINE void store_bundle(const Bundle<T>& y, T* to, int64_t count) {
  if (HWY_LIKELY(count >= Bundle<T>::kElements)) {
    BACKFLOW_UNROLL
    for (int i = 0; i < kBundleSize; ++i) store(y.v[i], to + i * kLanesOf<T>);
    return;
  }
  T staged[Bundle<T>::kElements];
  BACKFLOW_UNROLL
  for (int i = 0; i < kBundleSize; ++i) store(y.v[i], staged + i * kLanesOf<T>);
  copy_floats(count, staged, to);
}

template <class T, class F>
HWY_INLINE void map_bundles(int64_t count, const T* x, T* y, const F& f) {
  for (int64_t i = 0; i < count; i += Bundle<T>::kElements)
    store_bundle(f(load_bundle(x + i, count - i)), y + i, count - i);
}

/// These two take the name of a function below, as in `map_bundles<exp>(count, x, y)`.
template <Bundle<float> (*kFunction)(const Bundle<float>&)>
BACKFLOW_KERNEL void map_bundles(int64_t count, const float* x, float* y) {
  map_bundles(count, x, y, [](const Bundle<float>& v) HWY_ATTR { return kFunction(v); });
}
template <Bundle<double> (*kFunction)(const Bundle<double>&)>
BACKFLOW_KERNEL void map_bundles(int64_t count, const double* x, double* y) {
  map_bundles(count, x, y, [](const Bundle<double>& v) HWY_ATTR { return kFunction(v); });
}

/// Coefficients go from the constant up.
template <class T, class... Rest>
HWY_INLINE VectorOf<T> polynomial(VectorOf<T> x, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<T>(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat<T>(first));
  }
}

template <class T, class... Rest>
HWY_INLINE Bundle<T> polynomial(const Bundle<T>& x, T first, Rest... rest) {
  using V = VectorOf<T>;
  if constexpr (sizeof...(rest) == 0) {
    return each([first](V) HWY_ATTR { return splat<T>(first); }, x);
  } else {
    return each([first](V p, V v) HWY_ATTR { return hn::MulAdd(p, v, splat<T>(first)); }, polynomial(x, rest...), x);
  }
}

/// Adding this to a small number rounds it to an integer, which then lies in the low bits of the sum.
template <class T>
HWY_INLINE VectorOf<T> rounder() {
  return splat_either<T>(0x1.8p23f, 0x1.8p52);
}

/// ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
template <class T>
HWY_INLINE VectorOf<T> ln2_high() {
  return splat_either<T>(0x1.62e4p-1f, 0x1.62e42feep-1);
}
template <class T>
HWY_INLINE VectorOf<T> ln2_low() {
  return splat_either<T>(1.42860677e-6f, 1.9082149292705877e-10);
}

/// exp(x) = 2^n * (1 + fraction), where `rounded` is n + rounder().
template <class T>
struct ExpParts {
  Bundle<T> rounded, fraction;
};

template <class T>
HWY_INLINE ExpParts<T> exp_parts(const Bundle<T>& x) {
  using V = VectorOf<T>;
  Bundle<T> rounded = each([](V v) HWY_ATTR { return hn::MulAdd(v, like(v, std::numbers::log2e), rounder<T>()); }, x);
  const auto reduce = [](V v, V shifted) HWY_ATTR {
    const V n = shifted - rounder<T>();
    return hn::NegMulAdd(n, ln2_low<T>(), hn::NegMulAdd(n, ln2_high<T>(), v));
  };
  Bundle<T> r = each(reduce, x, rounded), p{};  // |r| <= ln(2) / 2
  if constexpr (kIsSingle<T>) {
    p = polynomial(r, 0.49999997f, 0.166665465f, 0.0416674353f, 0.00836625881f, 0.00138706458f);
  } else {
    p = polynomial(r, 0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326084, 0.0013888888888883711,
                   0.0001984126987500228, 2.480158732567746e-05, 2.755725517000089e-06, 2.755727347871858e-07,
                   2.5105312729622103e-08, 2.09147553258932e-09);
  }
  return {rounded, each([](V q, V v) HWY_ATTR { return hn::MulAdd(q, v * v, v); }, p, r)};
}

/// 2^(n + offset), which must be a normal number. Only the low bits of n count.
template <class T>
HWY_INLINE VectorOf<T> power_of_two(BitsOf<T> n, int offset = 0) {
  return hn::BitCast(Tag<T>(),
                     hn::ShiftLeft<kFractionBits<T>>(n + splat<hwy::MakeUnsigned<T>>(kExponentBias<T> + offset)));
}

/// Raises x to where exp(x) has just become zero.
template <class V>
HWY_INLINE V short_of_underflow(V x) {
  return at_least(x, splat_either<LaneOf<V>>(-105, -746));
}

/// Zero in the lanes where exp(x) is. They are kept from the multiplier, where an underflow is slow.
template <class V>
HWY_INLINE V unless_vanishing(V x, V value) {
  return hn::IfThenZeroElse(hn::Lt(x, splat_either<LaneOf<V>>(-104, -745.2)), value);
}

/// Lowers x to where exp(x) has just become infinite.
template <class V>
HWY_INLINE V short_of_overflow(V x) {
  return at_most(x, splat_either<LaneOf<V>>(89, 710));
}

/// exp(x) where x is not above zero.
template <class T>
HWY_INLINE Bundle<T> exp_of_negative(const Bundle<T>& x) {
  using V = VectorOf<T>;
  ExpParts<T> parts = exp_parts(each([](V v) HWY_ATTR { return short_of_underflow(v); }, x));
  const auto finish = [](V v, V rounded, V fraction) HWY_ATTR {
    const V raised = unless_vanishing(v, power_of_two<T>(bits_of(rounded), 64));  // Never denormal.
    return hn::MulAdd(fraction, raised, raised) * like(v, 0x1p-64);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

template <class T>
HWY_INLINE Bundle<T> exp(const Bundle<T>& x) {
  using V = VectorOf<T>;
  ExpParts<T> parts = exp_parts(each([](V v) HWY_ATTR { return short_of_underflow(short_of_overflow(v)); }, x));
  const auto finish = [](V v, V rounded, V fraction) HWY_ATTR {
    // Two factors reach both the denormals and infinity.
    const BitsOf<T> n = bits_of(rounded), half = hn::ShiftRight<1>(n);
    const V root = unless_vanishing(v, power_of_two<T>(half));
    return hn::MulAdd(fraction, root, root) * power_of_two<T>(n - half);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

/// Highway's portable Round() adds a half, which is wrong just below a tie.
template <class V>
HWY_INLINE V nearest_even(V x) {
  const V size = hn::Abs(x), all_whole = splat_either<LaneOf<V>>(0x1p23f, 0x1p52);
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, all_whole), (size + all_whole) - all_whole, size), x);
}

template <class V>
HWY_INLINE V saturate(V x, V bound) {
  return at_most(at_least(x, hn::Neg(bound)), bound);
}

template <class T>
HWY_INLINE Bundle<T> expm1(const Bundle<T>& x) {
  using V = VectorOf<T>;
  ExpParts<T> parts = exp_parts(each([](V v) HWY_ATTR { return at_least(short_of_overflow(v), like(v, -40)); }, x));
  const auto finish = [](V v, V rounded, V fraction) HWY_ATTR {
    const V half = power_of_two<T>(bits_of(rounded), -1);  // The whole may be too large.
    const V y = hn::MulAdd(fraction, half, half - like(v, 0.5)) * like(v, 2);
    return hn::IfThenElse(hn::Lt(hn::Abs(v), splat_either<T>(0x1p-25f, 0x1p-54)), v, y);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

template <class V>
HWY_INLINE V softsign(V x) {
  const V finite = saturate(x, like(x, 1e30));
  return finite / (hn::Abs(finite) + like(x, 1));
}

/// exp(-|x|)
template <class T>
HWY_INLINE Bundle<T> decay(const Bundle<T>& x) {
  return exp_of_negative(each([](VectorOf<T> v) HWY_ATTR { return hn::Or(v, like(v, -0.0)); }, x));
}

template <class T>
HWY_INLINE Bundle<T> sigmoid(const Bundle<T>& x) {
  using V = VectorOf<T>;
  // Near 1 the small remainder is computed first, because the gradient magnifies every ulp of error there.
  const auto finish = [](V v, V e) HWY_ATTR {
    const V remainder = e / (e + like(v, 1));
    return hn::IfThenElse(hn::Lt(v, zero<T>()), remainder, like(v, 1) - remainder);
  };
  return each(finish, x, decay(x));
}

template <class T>
HWY_INLINE Bundle<T> tanh(const Bundle<T>& x) {
  using V = VectorOf<T>;
  ExpParts<T> parts = exp_parts(each([](V v) HWY_ATTR { return at_most(hn::Abs(v), like(v, 20)) * like(v, -2); }, x));
  const auto finish = [](V v, V rounded, V fraction) HWY_ATTR {
    const V one = like(v, 1), scale = power_of_two<T>(bits_of(rounded));
    const V one_less = hn::NegMulAdd(fraction, scale, one - scale);  // 1 - exp(-2|x|), without cancellation
    const V e = hn::MulAdd(fraction, scale, scale);
    const auto is_near_one = hn::Lt(scale, like(v, 0.3));  // As in sigmoid().
    const V ratio = hn::IfThenElse(is_near_one, e + e, one_less) / hn::MulAdd(fraction, scale, one + scale);
    return hn::CopySignToAbs(hn::IfThenElse(is_near_one, one - ratio, ratio), v);
  };
  return each(finish, x, parts.rounded, parts.fraction);
}

/// (2 atanh(s) - 2 s) / s^3, from the square of an s up to 0.172.
template <class V>
HWY_INLINE V atanh_series(V square) {
  if constexpr (kIsSingle<LaneOf<V>>) {
    return polynomial(square, 0.666666666f, 0.40000122f, 0.285508026f, 0.233309641f);
  } else {
    return polynomial(square, 0.666666666666667, 0.3999999999989924, 0.2857142862609589, 0.2222221111514416,
                      0.18182890556695602, 0.1533167403016786, 0.1461703754879165);
  }
}

/// log(2^n * (1 + f)), for f from -0.293 to 0.415.
template <class V>
HWY_INLINE V log_of_parts(V n, V f) {
  using T = LaneOf<V>;
  V small = n * ln2_low<T>();
  if constexpr (kIsSingle<T>) {
    const V p = polynomial(f, -0.499999881f, 0.333333254f, -0.250016004f, 0.20002f, -0.166087627f, 0.141812176f,
                           -0.13244687f, 0.129085198f, -0.0762289912f);
    small = hn::MulAdd(p, f * f, small);
  } else {
    // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    const V s = f / (f + like(f, 2)), square = s * s;
    small = hn::MulAdd(s, hn::MulSub(atanh_series(square), square, f), small);
  }
  return hn::MulAdd(n, ln2_high<T>(), small + f);
}

/// x = 2^n * (1 + f), as log_of_parts() takes them.
template <class V>
struct LogParts {
  V n, f;
};

/// For a positive, normal x.
template <class V>
HWY_INLINE LogParts<V> log_parts(V x) {
  using T = LaneOf<V>;
  const BitsOf<T> bits = bits_of(x) + bits_of(like(x, 1));
  // The exponent, with its bias, of the nearest power of two.
  const BitsOf<T> exponent = hn::ShiftRight<kFractionBits<T>>(bits - bits_of(like(x, std::numbers::sqrt2 / 2)));
  return {hn::BitCast(Tag<T>(), exponent + bits_of(rounder<T>())) - (rounder<T>() + like(x, kExponentBias<T>)),
          hn::BitCast(Tag<T>(), bits - hn::ShiftLeft<kFractionBits<T>>(exponent)) - like(x, 1)};
}

template <class V>
HWY_INLINE V log(V x) {
  using T = LaneOf<V>;
  using Limits = std::numeric_limits<T>;
  const auto denormal = hn::Lt(x, splat<T>(Limits::min()));
  LogParts<V> parts = log_parts(hn::IfThenElse(denormal, x * like(x, 0x1p64), x));
  const V y = log_of_parts(parts.n - hn::IfThenElseZero(denormal, like(x, 64)), parts.f);
  const V at_edge = hn::IfThenElse(hn::Eq(x, zero<T>()), splat<T>(-Limits::infinity()), splat<T>(Limits::quiet_NaN()));
  return hn::IfThenElse(hn::Gt(x, zero<T>()), hn::IfThenElse(hn::Eq(x, splat<T>(Limits::infinity())), x, y), at_edge);
}

/// max(x, 0) + log(1 + exp(-|x|)). The 1 is never added, so that small results keep their digits.
template <class T>
HWY_INLINE Bundle<T> softplus(const Bundle<T>& x) {
  using V = VectorOf<T>;
  const auto finish = [](V v, V e) HWY_ATTR {
    const auto is_near_two = hn::Gt(e, like(v, std::numbers::sqrt2 - 1));
    const V f = hn::IfThenElse(is_near_two, hn::MulSub(e, like(v, 0.5), like(v, 0.5)), e);
    return relu(v) + log_of_parts(hn::IfThenElseZero(is_near_two, like(v, 1)), f);
  };
  return each(finish, x, decay(x));
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
