#include "kernels/reduce.h"

#include <cmath>

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// How many terms one accumulator takes before sums are added in pairs.
constexpr int64_t kRun = 32;

HWY_INLINE Vector sum_short_row(const float* x, int64_t n) {
  Vector sums[4] = {zero(), zero(), zero(), zero()};
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    BACKFLOW_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += load(x + i + j * kLanes);
  }
  for (; i < n; i += kLanes) sums[0] += load_up_to(x + i, n - i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

float sum_row(const float* x, int64_t n) {
  if (n <= kRun * 4 * kLanes) return sum_lanes(sum_short_row(x, n));
  const int64_t half = round_up(n / 2, 4 * kLanes);
  return sum_row(x, half) + sum_row(x + half, n - half);
}

/// The widest band of columns that is summed at once.
constexpr int64_t kBand = 512;

/// y[0, width) = scale * the sum of n rows.
void sum_band(const float* x, int64_t n, int64_t stride, int64_t width, float scale, float* y) {
  if (n > kRun) {
    HWY_ALIGN float rest[kBand];
    const int64_t half = round_up(n / 2, kRun);
    sum_band(x, half, stride, width, 1, y);
    sum_band(x + half * stride, n - half, stride, width, 1, rest);
    return map(width, y, [scale](Vector a, Vector b) HWY_ATTR { return (a + b) * splat(scale); }, y, rest);
  }
  int64_t j = 0;
  for (; j + 4 * kLanes <= width; j += 4 * kLanes) {
    Vector sums[4] = {zero(), zero(), zero(), zero()};
    for (int64_t i = 0; i < n; ++i) {
      BACKFLOW_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] += load(x + i * stride + j + v * kLanes);
    }
    BACKFLOW_UNROLL
    for (int v = 0; v < 4; ++v) store(sums[v] * splat(scale), y + j + v * kLanes);
  }
  for (; j < width; j += kLanes) {
    Vector sum = zero();
    for (int64_t i = 0; i < n; ++i) sum += load_up_to(x + i * stride + j, width - j);
    store_up_to(sum * splat(scale), y + j, width - j);
  }
}

void sum_alone(int64_t outer, int64_t n, int64_t inner, float scale, const float* x, float* y) {
  for (int64_t o = 0; o < outer; ++o, x += n * inner, y += inner) {
    if (inner == 1) {
      *y = scale * sum_row(x, n);
      continue;
    }
    for (int64_t j = 0; j < inner; j += kBand) sum_band(x + j, n, inner, std::min(kBand, inner - j), scale, y + j);
  }
}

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

void norm_band(const float* x, int64_t n, int64_t stride, int64_t width, float scale, float* y) {
  HWY_ALIGN double sums[kBand];
  std::fill_n(sums, width, 0.0);
  for (int64_t i = 0; i < n; ++i, x += stride) {
    int64_t j = 0;
    for (; j + kDoubleLanes <= width; j += kDoubleLanes)
      hn::Store(add_squares(x + j, hn::Load(kDoubles, sums + j)), kDoubles, sums + j);
    for (; j < width; ++j) sums[j] += static_cast<double>(x[j]) * x[j];
  }
  for (int64_t j = 0; j < width; ++j) y[j] = static_cast<float>(scale * std::sqrt(sums[j]));
}

void norm_alone(int64_t outer, int64_t n, int64_t inner, float scale, const float* x, float* y) {
  for (int64_t o = 0; o < outer; ++o, x += n * inner, y += inner) {
    if (inner == 1) {
      *y = static_cast<float>(scale * std::sqrt(row_squares(x, n)));
      continue;
    }
    for (int64_t j = 0; j < inner; j += kBand) norm_band(x + j, n, inner, std::min(kBand, inner - j), scale, y + j);
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(sum_alone);
HWY_EXPORT(norm_alone);

namespace {

void share_among_threads(MiddleReduction sum, int64_t outer, int64_t n, int64_t inner, float scale, const float* x,
                         float* y) {
  const int64_t tasks = outer == 1 ? task_count(n * inner / 2, n / 8) : 1;
  if (tasks == 1) {
    return for_ranges(outer, outer * n * inner / 2, 1,
                      [&](Range r) { sum(r.size(), n, inner, scale, x + r.begin * n * inner, y + r.begin * inner); });
  }
  // Each thread sums its own rows, which it is likely to have written.
  thread_local Scratch<float> scratch;
  float* partial = scratch.reserve(tasks * inner);
  parallel_for(tasks, [&](int64_t task) {
    const Range rows = piece(n, tasks, task);
    sum(1, rows.size(), inner, 1, x + rows.begin * inner, partial + task * inner);
  });
  sum(1, tasks, inner, scale, partial, y);
}

}  // namespace

void sum_middle(int64_t outer, int64_t n, int64_t inner, float scale, const float* x, float* y) {
  share_among_threads(HWY_DYNAMIC_DISPATCH(sum_alone), outer, n, inner, scale, x, y);
}

void norm_middle(int64_t outer, int64_t n, int64_t inner, float scale, const float* x, float* y) {
  share_among_threads(HWY_DYNAMIC_DISPATCH(norm_alone), outer, n, inner, scale, x, y);
}

}  // namespace backflow::kernels
#endif
