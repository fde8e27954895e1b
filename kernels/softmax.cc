#include "kernels/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/softmax.cc"
#include <hwy/foreach_target.h>

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// Short rows go through each stage in groups of about this many floats, so that they fill whole vectors of exp.
constexpr int64_t kGroupFloats = 1024;

constexpr float kLowest = -std::numeric_limits<float>::infinity();

/// A NaN may be missed here. It reaches the whole row through the sum.
HWY_INLINE float row_maximum(const float* x, int64_t n) {
  Vector most = splat(kLowest);
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) most = hn::Max(most, load(x + i));
  if (i < n) most = hn::Max(most, hn::IfThenElse(hn::FirstN(kFloats, n - i), load_first(kFloats, x + i, n - i), most));
  return hn::GetLane(hn::MaxOfLanes(kFloats, most));
}

/// Adds `term(i, left)` over the vectors of a row. Long rows go by blocks, to keep the rounding error small.
template <class Term>
HWY_INLINE float sum_terms(int64_t n, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < n; begin += kBlock) {
    Vector sum = zero();
    for (int64_t i = begin, end = std::min(n, begin + kBlock); i < end; i += kLanes) sum += term(i, n - i);
    total += sum_lanes(sum);
  }
  return static_cast<float>(total);
}

BACKFLOW_KERNEL void softmax_rows(int64_t rows, int64_t n, bool logarithm, const float* x, float* y) {
  if (n == 0) return;
  thread_local Scratch<float> scratch;
  const int64_t group = divide_up(kGroupFloats, n) * n;
  for (int64_t left = rows * n; left > 0; left -= group, x += group, y += group) {
    const int64_t count = std::min(group, left);
    for (int64_t row = 0; row < count; row += n) {
      const Vector most = splat(row_maximum(x + row, n));
      map(n, y + row, [&](Vector v) HWY_ATTR { return v - most; }, x + row);
    }
    float* const powers = logarithm ? scratch.reserve(count) : y;
    map_bundles<exp_of_negative>(count, y, powers);
    for (int64_t row = 0; row < count; row += n) {
      const float sum =
          sum_terms(n, [&](int64_t i, int64_t rest) HWY_ATTR { return load_up_to(powers + row + i, rest); });

      const Vector factor = splat(logarithm ? 1 : 1 / sum), term = splat(logarithm ? -std::log(sum) : -0.0f);
      map(n, y + row, [&](Vector v) HWY_ATTR { return hn::MulAdd(v, factor, term); }, y + row);
    }
  }
}

HWY_INLINE bool is_all_zero(const float* x, int64_t n) {
  return std::all_of(x, x + n, [](float v) { return v == 0; });
}

BACKFLOW_KERNEL void gradient_rows(int64_t rows, int64_t n, const float* y, const float* dy, float* dx) {
  for (int64_t r = 0; r < rows; ++r, y += n, dy += n, dx += n) {
    const float mean = sum_terms(
        n, [&](int64_t i, int64_t left) HWY_ATTR { return load_up_to(y + i, left) * load_up_to(dy + i, left); });
    if (HWY_UNLIKELY(std::isnan(mean)) && is_all_zero(dy, n)) {
      fill_floats(n, 0, dx);
    } else {
      map(n, dx, [mean](Vector p, Vector g) HWY_ATTR { return p * (g - splat(mean)); }, y, dy);
    }
  }
}

BACKFLOW_KERNEL void log_gradient_rows(int64_t rows, int64_t n, const float* y, const float* dy, float* dx) {
  if (n == 0) return;
  thread_local Scratch<float> scratch;
  const int64_t group = divide_up(kGroupFloats, n) * n;
  float* const powers = scratch.reserve(group);
  for (int64_t left = rows * n; left > 0; left -= group, y += group) {
    const int64_t count = std::min(group, left);
    map_bundles<exp>(count, y, powers);
    for (const float* p = powers; p < powers + count; p += n, dy += n, dx += n) {
      const float sum = sum_terms(n, [&](int64_t i, int64_t rest) HWY_ATTR { return load_up_to(dy + i, rest); });
      if (sum == 0 && is_all_zero(dy, n)) {
        fill_floats(n, 0, dx);
      } else {
        map(n, dx, [sum](Vector power, Vector g) HWY_ATTR { return hn::NegMulAdd(power, splat(sum), g); }, p, dy);
      }
    }
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(softmax_rows);
HWY_EXPORT(gradient_rows);
HWY_EXPORT(log_gradient_rows);

namespace {

void normalise(int64_t rows, int64_t n, bool logarithm, const float* x, float* y) {
  for_ranges(rows, 8 * rows * n, 1, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(softmax_rows)(r.size(), n, logarithm, x + r.begin * n, y + r.begin * n);
  });
}

}  // namespace

void softmax(int64_t rows, int64_t n, const float* x, float* y) { normalise(rows, n, false, x, y); }

void log_softmax(int64_t rows, int64_t n, const float* x, float* y) { normalise(rows, n, true, x, y); }

void softmax_gradient(int64_t rows, int64_t n, const float* y, const float* dy, float* dx) {
  for_ranges(rows, 2 * rows * n, 1, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(gradient_rows)(r.size(), n, y + r.begin * n, dy + r.begin * n, dx + r.begin * n);
  });
}

void log_softmax_gradient(int64_t rows, int64_t n, const float* y, const float* dy, float* dx) {
  for_ranges(rows, 8 * rows * n, 1, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(log_gradient_rows)(r.size(), n, y + r.begin * n, dy + r.begin * n, dx + r.begin * n);
  });
}

}  // namespace backflow::kernels
#endif
