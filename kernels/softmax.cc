#include "kernels/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/softmax.cc"
#include <hwy/foreach_target.h>

#include "kernels/math-inl.h"
#include "kernels/reduce-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// Short rows go through each stage in groups of about this many elements, so that they fill whole vectors of exp.
constexpr int64_t kGroupSize = 1024;

/// A NaN may be missed here. It reaches the whole row through the sum.
template <class T>
HWY_INLINE T row_maximum(const T* x, int64_t n) {
  VectorOf<T> most = splat<T>(-std::numeric_limits<T>::infinity());
  int64_t i = 0;
  for (; i + kLanesOf<T> <= n; i += kLanesOf<T>) most = hn::Max(most, load(x + i));
  if (i < n)
    most = hn::Max(most, hn::IfThenElse(hn::FirstN(Tag<T>(), n - i), load_first(Tag<T>(), x + i, n - i), most));
  return hn::GetLane(hn::MaxOfLanes(Tag<T>(), most));
}

/// Adds `term(i, left)` over the vectors of a row. Long rows go by blocks, to keep the rounding error small.
template <class T, class Term>
HWY_INLINE T sum_terms(int64_t n, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanesOf<T>;
  double total = 0;
  for (int64_t begin = 0; begin < n; begin += kBlock) {
    VectorOf<T> sum = zero<T>();
    for (int64_t i = begin, end = std::min(n, begin + kBlock); i < end; i += kLanesOf<T>) sum += term(i, n - i);
    total += sum_lanes(sum);
  }
  return static_cast<T>(total);
}

template <class T>
BACKFLOW_KERNEL void softmax_rows(int64_t rows, int64_t n, bool logarithm, const T* x, T* y) {
  thread_local Scratch<T> scratch;
  const int64_t group = divide_up(kGroupSize, n) * n;
  // Short rows are not changed in place, where each would wait for the store of the one before.
  const bool is_short = n < 4 * kLanesOf<T>;
  T* const room = is_short || logarithm ? scratch.reserve(2 * group) : nullptr;
  for (int64_t left = rows * n; left > 0; left -= group, x += group, y += group) {
    const int64_t count = std::min(group, left);
    T* const shifted = is_short ? room + group : y;
    for (int64_t row = 0; row < count; row += n) {
      const VectorOf<T> most = splat<T>(row_maximum(x + row, n));
      map(n, shifted + row, [&](VectorOf<T> v) HWY_ATTR { return v - most; }, x + row);
    }
    T* const powers = logarithm ? room : shifted;
    map_bundles<exp_of_negative>(count, shifted, powers);
    for (int64_t row = 0; row < count; row += n) {
      const T sum =
          sum_terms<T>(n, [&](int64_t i, int64_t rest) HWY_ATTR { return load_up_to(powers + row + i, rest); });

      const VectorOf<T> factor = splat<T>(logarithm ? 1 : 1 / sum),
                        term = splat<T>(logarithm ? -std::log(sum) : T{-0.0});
      map(n, y + row, [&](VectorOf<T> v) HWY_ATTR { return hn::MulAdd(v, factor, term); }, shifted + row);
    }
  }
}

template <class T>
HWY_INLINE bool is_all_zero(const T* x, int64_t n, int64_t stride = 1) {
  int64_t i = 0;
  while (i < n && x[i * stride] == 0) ++i;
  return i == n;
}

template <class T>
BACKFLOW_KERNEL void gradient_rows(int64_t rows, int64_t n, const T* y, const T* dy, T* dx) {
  for (int64_t r = 0; r < rows; ++r, y += n, dy += n, dx += n) {
    const T mean = sum_terms<T>(
        n, [&](int64_t i, int64_t left) HWY_ATTR { return load_up_to(y + i, left) * load_up_to(dy + i, left); });
    if (HWY_UNLIKELY(std::isnan(mean)) && is_all_zero(dy, n)) {
      std::fill_n(dx, n, T{0});
    } else {
      map(n, dx, [mean](VectorOf<T> p, VectorOf<T> g) HWY_ATTR { return p * (g - splat<T>(mean)); }, y, dy);
    }
  }
}

template <class T>
BACKFLOW_KERNEL void log_gradient_rows(int64_t rows, int64_t n, const T* y, const T* dy, T* dx) {
  thread_local Scratch<T> scratch;
  const int64_t group = divide_up(kGroupSize, n) * n;
  T* const powers = scratch.reserve(group);
  for (int64_t left = rows * n; left > 0; left -= group, y += group) {
    const int64_t count = std::min(group, left);
    map_bundles<exp>(count, y, powers);
    for (const T* p = powers; p < powers + count; p += n, dy += n, dx += n) {
      const T sum = sum_terms<T>(n, [&](int64_t i, int64_t rest) HWY_ATTR { return load_up_to(dy + i, rest); });
      if (sum == 0 && is_all_zero(dy, n)) {
        std::fill_n(dx, n, T{0});
      } else {
        map(
            n, dx, [sum](VectorOf<T> power, VectorOf<T> g) HWY_ATTR { return hn::NegMulAdd(power, splat<T>(sum), g); },
            p, dy);
      }
    }
  }
}

/// Lines that lie side by side, so that each lane has its own: n rows of at most kBand columns.
struct Band {
  int64_t n, width, stride;
};

template <class T>
BACKFLOW_KERNEL void softmax_columns(Band band, bool logarithm, const T* x, T* y) {
  using V = VectorOf<T>;
  const auto [n, width, stride] = band;
  thread_local Scratch<T> scratch;
  T* const powers = scratch.reserve(n * width);  // Without gaps, they fill whole vectors of exp.
  HWY_ALIGN T most[kBand], sums[kBand];
  extreme_band<false>(x, n, stride, width, most);
  for (int64_t i = 0; i < n; ++i)
    map(width, powers + i * width, [](V v, V top) HWY_ATTR { return v - top; }, x + i * stride, most);
  map_bundles<exp_of_negative>(n * width, powers, powers);
  sum_band<8>(Terms<T>{powers}, n, width, width, T{1}, sums);  // In short runs, as one term is often most of the sum.
  if (logarithm) {
    map(width, sums, [](V sum) HWY_ATTR { return log(sum); }, sums);
    for (int64_t i = 0; i < n; ++i)
      map(
          width, y + i * stride, [](V v, V top, V term) HWY_ATTR { return v - top - term; }, x + i * stride, most,
          sums);
    return;
  }
  map(width, sums, [](V sum) HWY_ATTR { return splat<T>(1) / sum; }, sums);
  for (int64_t i = 0; i < n; ++i)
    map(width, y + i * stride, [](V power, V factor) HWY_ATTR { return power * factor; }, powers + i * width, sums);
}

template <class T>
BACKFLOW_KERNEL void gradient_columns(Band band, bool logarithm, const T* y, const T* dy, T* dx) {
  using V = VectorOf<T>;
  const auto [n, width, stride] = band;
  HWY_ALIGN T sums[kBand];
  if (logarithm) {
    sum_band(Terms<T>{dy}, n, stride, width, T{1}, sums);
  } else {
    sum_band(ProductTerms<T>{y, dy}, n, stride, width, T{1}, sums);
  }
  int64_t unused[kBand], unused_count = 0;
  for (int64_t j = 0; j < width; ++j) {
    if ((logarithm ? sums[j] == 0 : std::isnan(sums[j])) && is_all_zero(dy + j, n, stride)) unused[unused_count++] = j;
  }
  thread_local Scratch<T> scratch;
  T* const powers = logarithm ? scratch.reserve(n * width) : nullptr;
  if (logarithm) {
    for (int64_t i = 0; i < n; ++i) copy_floats(width, y + i * stride, powers + i * width);
    map_bundles<exp>(n * width, powers, powers);
  }
  for (int64_t i = 0; i < n; ++i, y += stride, dy += stride, dx += stride) {
    if (logarithm) {
      map(
          width, dx, [](V power, V sum, V g) HWY_ATTR { return hn::NegMulAdd(power, sum, g); }, powers + i * width,
          sums, dy);
    } else {
      map(width, dx, [](V p, V mean, V g) HWY_ATTR { return p * (g - mean); }, y, sums, dy);
    }
    for (int64_t k = 0; k < unused_count; ++k) dx[unused[k]] = 0;
  }
}

/// Calls `rows(count, offset)` on runs of rows if `inner` is 1, and otherwise `columns(band, offset)` on each band.
template <class T, class Rows, class Columns>
void for_lines(int64_t outer, int64_t n, int64_t inner, int64_t cost, const Rows& rows, const Columns& columns) {
  const int64_t work = cost * outer * n * inner;
  if (work == 0) return;
  if (inner == 1) return for_ranges(outer, work, 1, [&](Range r) HWY_ATTR { rows(r.size(), r.begin * n); });
  // A band stays in the cache from its first pass to its last.
  const int64_t width = std::clamp(4 * kGroupSize / n / kLineOf<T> * kLineOf<T>, 4 * kLineOf<T>, kBand);
  const int64_t bands = divide_up(inner, width);
  for_ranges(outer * bands, work, 1, [&](Range r) HWY_ATTR {
    for (int64_t index = r.begin; index < r.end; ++index) {
      const int64_t left = index % bands * width;
      columns(Band{n, std::min(width, inner - left), inner}, index / bands * n * inner + left);
    }
  });
}

template <class T>
void normalise(int64_t outer, int64_t n, int64_t inner, bool logarithm, const T* x, T* y) {
  for_lines<T>(
      outer, n, inner, 8, [&](int64_t rows, int64_t at) HWY_ATTR { softmax_rows(rows, n, logarithm, x + at, y + at); },
      [&](Band band, int64_t at) HWY_ATTR { softmax_columns(band, logarithm, x + at, y + at); });
}

template <class T>
void pull_back(int64_t outer, int64_t n, int64_t inner, bool logarithm, const T* y, const T* dy, T* dx) {
  for_lines<T>(
      outer, n, inner, logarithm ? 8 : 2,
      [&](int64_t rows, int64_t at)
          HWY_ATTR { (logarithm ? log_gradient_rows<T> : gradient_rows<T>)(rows, n, y + at, dy + at, dx + at); },
      [&](Band band, int64_t at) HWY_ATTR { gradient_columns(band, logarithm, y + at, dy + at, dx + at); });
}

BACKFLOW_FOR_BOTH_FLOATS(normalise);
BACKFLOW_FOR_BOTH_FLOATS(pull_back);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(normalise);
BACKFLOW_EXPORT_BOTH_FLOATS(pull_back);

template <class T>
void softmax(int64_t outer, int64_t n, int64_t inner, const T* x, T* y) {
  BACKFLOW_DISPATCH(T, normalise)(outer, n, inner, false, x, y);
}

template <class T>
void log_softmax(int64_t outer, int64_t n, int64_t inner, const T* x, T* y) {
  BACKFLOW_DISPATCH(T, normalise)(outer, n, inner, true, x, y);
}

template <class T>
void softmax_gradient(int64_t outer, int64_t n, int64_t inner, const T* y, const T* dy, T* dx) {
  BACKFLOW_DISPATCH(T, pull_back)(outer, n, inner, false, y, dy, dx);
}

template <class T>
void log_softmax_gradient(int64_t outer, int64_t n, int64_t inner, const T* y, const T* dy, T* dx) {
  BACKFLOW_DISPATCH(T, pull_back)(outer, n, inner, true, y, dy, dx);
}

BACKFLOW_INSTANTIATE(softmax);
BACKFLOW_INSTANTIATE(log_softmax);
BACKFLOW_INSTANTIATE(softmax_gradient);
BACKFLOW_INSTANTIATE(log_softmax_gradient);

}  // namespace backflow::kernels
#endif
