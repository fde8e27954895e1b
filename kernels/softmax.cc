#include "kernels/softmax.h"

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

/// Rows that go through each stage together, so that their chains of dependent operations overlap.
constexpr int64_t kGroup = 8;

/// The last vector of a row, with minus infinity in the lanes beyond it.
HWY_INLINE Vector load_last(const float* x, int64_t count) {
  return hn::IfThenElse(hn::FirstN(kFloats, count), load_first(kFloats, x, count),
                        splat(-std::numeric_limits<float>::infinity()));
}

/// A NaN may be missed here. It reaches the whole row through the sum.
HWY_INLINE float row_maximum(const float* x, int64_t n) {
  Vector most = splat(-std::numeric_limits<float>::infinity());
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) most = hn::Max(most, load(x + i));
  if (i < n) most = hn::Max(most, load_last(x + i, n - i));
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

void softmax_rows(int64_t rows, int64_t n, bool logarithm, const float* x, float* y) {
  for (int64_t top = 0; top < rows; top += kGroup, x += kGroup * n, y += kGroup * n) {
    const int64_t group = std::min(kGroup, rows - top);
    float most[kGroup], sums[kGroup];
    for (int64_t r = 0; r < group; ++r) most[r] = row_maximum(x + r * n, n);
    for (int64_t r = 0; r < group; ++r) {
      sums[r] =
          sum_terms(n, [in = x + r * n, out = y + r * n, shift = most[r], logarithm](int64_t i, int64_t left) HWY_ATTR {
            const Vector e =
                exp_of_negative((HWY_LIKELY(left >= kLanes) ? load(in + i) : load_last(in + i, left)) - splat(shift));
            if (!logarithm) store_up_to(e, out + i, left);
            return e;
          });
    }
    for (int64_t r = 0; r < group; ++r) {
      if (logarithm) {
        const Vector shift = splat(most[r]), log_sum = splat(std::log(sums[r]));
        map(n, y + r * n, [&](Vector v) HWY_ATTR { return v - shift - log_sum; }, x + r * n);
      } else {
        const Vector scale = splat(1 / sums[r]);
        map(n, y + r * n, [&](Vector v) HWY_ATTR { return v * scale; }, y + r * n);
      }
    }
  }
}

void gradient_rows(int64_t rows, int64_t n, const float* y, const float* dy, float* dx) {
  for (int64_t r = 0; r < rows; ++r, y += n, dy += n, dx += n) {
    const Vector mean = splat(sum_terms(
        n, [&](int64_t i, int64_t left) HWY_ATTR { return load_up_to(y + i, left) * load_up_to(dy + i, left); }));
    map(n, dx, [&](Vector p, Vector g) HWY_ATTR { return p * (g - mean); }, y, dy);
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(softmax_rows);
HWY_EXPORT(gradient_rows);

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

}  // namespace backflow::kernels
#endif
