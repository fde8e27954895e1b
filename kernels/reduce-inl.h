// Sums and extremes of a band of columns, which reductions and softmax share.
#if defined(BACKFLOW_KERNELS_REDUCE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_REDUCE_INL_H
#undef BACKFLOW_KERNELS_REDUCE_INL_H
#else
#define BACKFLOW_KERNELS_REDUCE_INL_H
#endif

#include <algorithm>

#include "kernels/simd-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// How many terms one accumulator takes before sums are added in pairs.
constexpr int64_t kRun = 32;

/// The widest band of columns that is reduced at once.
constexpr int64_t kBand = 512;

/// The terms of a sum: the elements of an array.
template <class T>
struct Terms {
  const T* x;

  HWY_INLINE Terms operator+(int64_t offset) const { return {x + offset}; }
  [[nodiscard]] HWY_INLINE VectorOf<T> at(int64_t i, int64_t left = kLanesOf<T>) const {
    return load_up_to(x + i, left);
  }
};

/// The products of the elements of two arrays, each rounded as if it had been stored.
template <class T>
struct ProductTerms {
  const T *x, *y;

  HWY_INLINE ProductTerms operator+(int64_t offset) const { return {x + offset, y + offset}; }
  [[nodiscard]] HWY_INLINE VectorOf<T> at(int64_t i, int64_t left = kLanesOf<T>) const {
    return load_up_to(x + i, left) * load_up_to(y + i, left);
  }
};

/// y[0, width) = scale * the sum of n rows.
template <int64_t kTerms = kRun, template <class> class Source, class T>
void sum_band(Source<T> x, int64_t n, int64_t stride, int64_t width, T scale, T* y) {
  using V = VectorOf<T>;
  constexpr int64_t kStep = kLanesOf<T>;
  if (n > kTerms) {
    HWY_ALIGN T rest[kBand];
    const int64_t half = round_up(n / 2, kTerms);
    sum_band<kTerms>(x, half, stride, width, T{1}, y);
    sum_band<kTerms>(x + half * stride, n - half, stride, width, T{1}, rest);
    return map(width, y, [scale](V a, V b) HWY_ATTR { return (a + b) * splat<T>(scale); }, y, rest);
  }
  int64_t j = 0;
  for (; j + 4 * kStep <= width; j += 4 * kStep) {
    V sums[4] = {zero<T>(), zero<T>(), zero<T>(), zero<T>()};
    for (int64_t i = 0; i < n; ++i) {
      BACKFLOW_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] += x.at(i * stride + j + v * kStep);
    }
    BACKFLOW_UNROLL
    for (int v = 0; v < 4; ++v) store(sums[v] * splat<T>(scale), y + j + v * kStep);
  }
  for (; j < width; j += kStep) {
    V sum = zero<T>();
    for (int64_t i = 0; i < n; ++i) sum += x.at(i * stride + j, width - j);
    store_up_to(sum * splat<T>(scale), y + j, width - j);
  }
}

/// The lanes in which `best` stays ahead of a later element: it is no worse, or is NaN.
template <bool kSmallest, class V>
HWY_INLINE auto stays_ahead(V best, V next) {
  return hn::Or(kSmallest ? hn::Le(best, next) : hn::Ge(best, next), hn::IsNaN(best));
}

/// Rows that go through a register before the next columns have their turn. Few, so that the turns overlap.
constexpr int64_t kContestRows = 8;

/// y[0, width) = the first of the largest or smallest elements in n rows, of which there is at least one.
template <bool kSmallest, class T>
void extreme_band(const T* x, int64_t n, int64_t stride, int64_t width, T* y) {
  for (int64_t first = 0; first < n; first += kContestRows) {
    const int64_t end = std::min(n, first + kContestRows);
    for (int64_t j = 0; j < width; j += kLanesOf<T>) {
      VectorOf<T> best = load_up_to((first == 0 ? x : y) + j, width - j);
      for (int64_t i = first; i < end; ++i) {
        const VectorOf<T> next = load_up_to(x + i * stride + j, width - j);
        best = hn::IfThenElse(stays_ahead<kSmallest>(best, next), best, next);
      }
      store_up_to(best, y + j, width - j);
    }
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
