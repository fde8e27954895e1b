#include "kernels/loss/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/loss/cross_entropy.cc"
#include <hwy/foreach_target.h>

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// The last `count` elements of a row, and then scores that have no weight.
template <class T>
HWY_INLINE Bundle<T> last_scores(const T* x, int64_t count) {
  T scores[Bundle<T>::kElements];
  std::fill(std::copy_n(x, count, scores), std::end(scores), -std::numeric_limits<T>::infinity());
  return load_bundle(scores, Bundle<T>::kElements);
}

template <class T>
HWY_INLINE Bundle<T> powers_below(const Bundle<T>& x, T top) {
  return exp_of_negative(each([top](VectorOf<T> v) HWY_ATTR { return v - splat<T>(top); }, x));
}

template <class T>
HWY_INLINE VectorOf<T> bundle_sum(const Bundle<T>& x) {
  VectorOf<T> sum = x.v[0];
  BACKFLOW_UNROLL
  for (int i = 1; i < kBundleSize; ++i) sum += x.v[i];
  return sum;
}

/// The maximum may miss a NaN, which then reaches the total.
template <class T>
BACKFLOW_KERNEL SoftmaxScale<T> scale_of_row(int64_t n, const T* x, const T* next) {
  constexpr int64_t kStep = Bundle<T>::kElements;
  constexpr int64_t kBlock = 16 * kStep;  // Short enough for sums in float32.
  const int64_t whole = n / kStep * kStep;
  Bundle<T> rest = last_scores(x + whole, n - whole), most = rest;
  for (int64_t i = 0; i < whole; i += kStep)
    most = each([](VectorOf<T> a, VectorOf<T> b) HWY_ATTR { return hn::Max(a, b); }, most, load_bundle(x + i, kStep));
  VectorOf<T> tops = most.v[0];
  BACKFLOW_UNROLL
  for (int i = 1; i < kBundleSize; ++i) tops = hn::Max(tops, most.v[i]);
  const T top = hn::GetLane(hn::MaxOfLanes(Tag<T>(), tops));

  double total = sum_lanes(bundle_sum(powers_below(rest, top)));
  for (int64_t begin = 0; begin < whole; begin += kBlock) {
    VectorOf<T> sum = zero<T>();
    for (int64_t i = begin, end = std::min(whole, begin + kBlock); i < end; i += kStep) {
      for (int64_t line = 0; line < kStep; line += kLineOf<T>) __builtin_prefetch(next + i + line, 0, 2);
      sum += bundle_sum(powers_below(load_bundle(x + i, kStep), top));
    }
    total += sum_lanes(sum);
  }
  return {top, static_cast<T>(total)};
}

template <class T>
BACKFLOW_KERNEL void weighted_powers(int64_t n, const T* x, T top, T factor, T* y) {
  map_bundles(n, x, y, [top, factor](const Bundle<T>& scores) HWY_ATTR {
    return each([factor](VectorOf<T> power) HWY_ATTR { return power * splat<T>(factor); }, powers_below(scores, top));
  });
}

BACKFLOW_FOR_BOTH_FLOATS(scale_of_row);
BACKFLOW_FOR_BOTH_FLOATS(weighted_powers);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(scale_of_row);
BACKFLOW_EXPORT_BOTH_FLOATS(weighted_powers);

template <class T>
SoftmaxScale<T> softmax_scale(int64_t n, const T* x, const T* next) {
  return BACKFLOW_DISPATCH(T, scale_of_row)(n, x, next);
}

template <class T>
void softmax_error(int64_t n, const T* x, SoftmaxScale<T> scale, int64_t label, T weight, T* y) {
  const T own = std::exp(x[label] - scale.top) / scale.total;
  BACKFLOW_DISPATCH(T, weighted_powers)(n, x, scale.top, weight / scale.total, y);
  y[label] = weight * (own - 1);
}

BACKFLOW_INSTANTIATE(softmax_scale);
BACKFLOW_INSTANTIATE(softmax_error);

}  // namespace backflow::kernels
#endif
