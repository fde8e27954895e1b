#include "kernels/reduce.h"

#include <cmath>

#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cc"
#include <hwy/foreach_target.h>

#include "kernels/reduce-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

template <template <class> class Source, class T>
HWY_INLINE T sum_short_row(Source<T> x, int64_t n) {
  constexpr int64_t kStep = kLanesOf<T>;
  VectorOf<T> sums[4] = {zero<T>(), zero<T>(), zero<T>(), zero<T>()};
  int64_t i = 0;
  for (; i + 4 * kStep <= n; i += 4 * kStep) {
    BACKFLOW_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += x.at(i + j * kStep);
  }
  for (; i < n; i += kStep) sums[0] += x.at(i, n - i);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <template <class> class Source, class T>
T sum_row(Source<T> x, int64_t n) {
  if (n <= kRun * 4 * kLanesOf<T>) return sum_short_row(x, n);
  const int64_t half = round_up(n / 2, 4 * kLanesOf<T>);
  return sum_row(x, half) + sum_row(x + half, n - half);
}

template <template <class> class Source, class T>
void sum_lines(int64_t outer, int64_t n, int64_t inner, T scale, Source<T> x, T* y) {
  for (int64_t o = 0; o < outer; ++o, x = x + n * inner, y += inner) {
    if (inner == 1) {
      *y = scale * (n <= 4 * kLanesOf<T> ? sum_short_row(x, n) : sum_row(x, n));
      continue;
    }
    for (int64_t j = 0; j < inner; j += kBand) sum_band(x + j, n, inner, std::min(kBand, inner - j), scale, y + j);
  }
}

/// Of a * b, unless `b` is null.
template <class T>
void sum_alone(int64_t outer, int64_t n, int64_t inner, T scale, const T* a, const T* b, T* y) {
  if (b == nullptr) return sum_lines(outer, n, inner, scale, Terms<T>{a}, y);
  sum_lines(outer, n, inner, scale, ProductTerms<T>{a, b}, y);
}

// The squares of floats are summed as doubles, where none overflows or vanishes.
constexpr hn::ScalableTag<double> kDoubles;
constexpr int64_t kDoubleLanes = hn::MaxLanes(kDoubles);
using DoubleVector = hn::Vec<decltype(kDoubles)>;

HWY_INLINE DoubleVector add_squares(const float* x, DoubleVector sum) {
  const DoubleVector v = hn::PromoteTo(kDoubles, hn::LoadU(hn::Rebind<float, hn::ScalableTag<double>>(), x));
  return hn::MulAdd(v, v, sum);
}

HWY_INLINE double row_squares(const float* x, int64_t n) {
  DoubleVector sums[4] = {hn::Zero(kDoubles), hn::Zero(kDoubles), hn::Zero(kDoubles), hn::Zero(kDoubles)};
  int64_t i = 0;
  for (; i + 4 * kDoubleLanes <= n; i += 4 * kDoubleLanes) {
    BACKFLOW_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] = add_squares(x + i + j * kDoubleLanes, sums[j]);
  }
  for (; i + kDoubleLanes <= n; i += kDoubleLanes) sums[0] = add_squares(x + i, sums[0]);
  double total = hn::GetLane(hn::SumOfLanes(kDoubles, (sums[0] + sums[1]) + (sums[2] + sums[3])));
  for (; i < n; ++i) total += static_cast<double>(x[i]) * x[i];
  return total;
}

void norm_band(const float* x, int64_t n, int64_t stride, int64_t width, float* y) {
  HWY_ALIGN double sums[kBand];
  std::fill_n(sums, width, 0.0);
  for (int64_t i = 0; i < n; ++i, x += stride) {
    int64_t j = 0;
    for (; j + kDoubleLanes <= width; j += kDoubleLanes)
      hn::Store(add_squares(x + j, hn::Load(kDoubles, sums + j)), kDoubles, sums + j);
    for (; j < width; ++j) sums[j] += static_cast<double>(x[j]) * x[j];
  }
  for (int64_t j = 0; j < width; ++j) y[j] = static_cast<float>(std::sqrt(sums[j]));
}

void norm_lines(int64_t outer, int64_t n, int64_t inner, const float* x, float* y) {
  for (int64_t o = 0; o < outer; ++o, x += n * inner, y += inner) {
    if (inner == 1) {
      *y = static_cast<float>(std::sqrt(row_squares(x, n)));
      continue;
    }
    for (int64_t j = 0; j < inner; j += kBand) norm_band(x + j, n, inner, std::min(kBand, inner - j), y + j);
  }
}

/// In a unit near the largest element. A power of two leaves whole norms exact.
double rescaled_norm(const double* x, int64_t n, int64_t stride) {
  double largest = 0, sum = 0;
  for (int64_t i = 0; i < n; ++i) largest = std::max(largest, std::abs(x[i * stride]));
  if (largest == 0 || std::isinf(largest)) return largest;
  const double unit = std::ldexp(1.0, std::ilogb(largest));
  for (int64_t i = 0; i < n; ++i) sum += (x[i * stride] / unit) * (x[i * stride] / unit);
  return unit * std::sqrt(sum);
}

/// Doubles have no wider type, so the rare line whose sum is out of range is measured again.
void norm_lines(int64_t outer, int64_t n, int64_t inner, const double* x, double* y) {
  constexpr double kLeastSafe = 0x1p-900;
  sum_lines(outer, n, inner, 1.0, ProductTerms<double>{x, x}, y);
  for (int64_t o = 0; o < outer; ++o, x += n * inner, y += inner) {
    for (int64_t j = 0; j < inner; ++j)
      y[j] = y[j] < kLeastSafe || std::isinf(y[j]) ? rescaled_norm(x + j, n, inner) : std::sqrt(y[j]);
  }
}

template <class T>
void norm_alone(int64_t outer, int64_t n, int64_t inner, T /*scale*/, const T* x, const T* /*b*/, T* y) {
  norm_lines(outer, n, inner, x, y);
}

BACKFLOW_FOR_BOTH_FLOATS(sum_alone);
BACKFLOW_FOR_BOTH_FLOATS(norm_alone);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(sum_alone);
BACKFLOW_EXPORT_BOTH_FLOATS(norm_alone);

namespace {

template <class T, class Sum>
void share_among_threads(Sum sum, int64_t outer, int64_t n, int64_t inner, T scale, const T* a, const T* b, T* y) {
  const auto b_from = [b](int64_t offset) { return b == nullptr ? b : b + offset; };
  const int64_t tasks = outer == 1 ? task_count(n * inner / 2, n / 8) : 1;
  if (tasks == 1) {
    return for_ranges(outer, outer * n * inner / 2, 1, [&](Range r) {
      sum(r.size(), n, inner, scale, a + r.begin * n * inner, b_from(r.begin * n * inner), y + r.begin * inner);
    });
  }
  // Each thread sums its own rows, which it is likely to have written.
  thread_local Scratch<T> scratch;
  T* partial = scratch.reserve(tasks * inner);
  parallel_for(tasks, [&](int64_t task) {
    const Range rows = piece(n, tasks, task);
    sum(1, rows.size(), inner, 1, a + rows.begin * inner, b_from(rows.begin * inner), partial + task * inner);
  });
  sum(1, tasks, inner, scale, partial, nullptr, y);
}

}  // namespace

template <class T>
void sum_products_middle(int64_t outer, int64_t n, int64_t inner, double scale, const T* a, const T* b, T* y) {
  share_among_threads<T>(BACKFLOW_DISPATCH(T, sum_alone), outer, n, inner, T(scale), a, b, y);
}

template <class T>
void sum_middle(int64_t outer, int64_t n, int64_t inner, double scale, const T* x, T* y) {
  sum_products_middle<T>(outer, n, inner, scale, x, nullptr, y);
}

template <class T>
void norm_middle(int64_t outer, int64_t n, int64_t inner, const T* x, T* y) {
  share_among_threads<T>(BACKFLOW_DISPATCH(T, norm_alone), outer, n, inner, 1, x, nullptr, y);
}

BACKFLOW_INSTANTIATE(sum_middle);
BACKFLOW_INSTANTIATE(sum_products_middle);
BACKFLOW_INSTANTIATE(norm_middle);

}  // namespace backflow::kernels
#endif
