#include "kernels/normalize.h"

#include <cmath>

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/normalize.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// The mean of `term(x...)` over a channel. It goes by blocks, to keep the rounding error small.
template <class Term, class... Inputs>
HWY_INLINE float channel_mean(const Channels& dims, int64_t channel, const Term& term, const Inputs*... x) {
  constexpr int64_t kBlock = 32 * kLanes;
  double total = 0;
  for (int64_t outer = 0; outer < dims.outer; ++outer) {
    const int64_t first = (outer * dims.count + channel) * dims.inner;
    for (int64_t i = first; i < first + dims.inner;) {
      const int64_t end = std::min(i + kBlock, first + dims.inner);
      Vector sum = zero();
      for (; i + kLanes <= end; i += kLanes) sum += term(load(x + i)...);
      if (i < end)
        sum += hn::IfThenElseZero(hn::FirstN(kFloats, end - i), term(load_first(kFloats, x + i, end - i)...));
      total += sum_lanes(sum);
      i = end;
    }
  }
  return static_cast<float>(total / static_cast<double>(dims.outer * dims.inner));
}

template <class F, class... Inputs>
HWY_INLINE void map_channel(const Channels& dims, int64_t channel, float* y, const F& f, const Inputs*... x) {
  for (int64_t outer = 0; outer < dims.outer; ++outer) {
    const int64_t first = (outer * dims.count + channel) * dims.inner;
    map(dims.inner, y + first, f, (x + first)...);
  }
}

/// Whether moments that were found in float32 can be trusted. The mean's rounding error is magnified by the factor.
HWY_INLINE bool fits_float32(float mean, float factor) {
  return factor > 1e-15f && factor < 1e15f && std::abs(mean) * factor < 64;
}

template <class Term>
double precise_mean(const Channels& dims, int64_t channel, const float* x, const Term& term) {
  double total = 0;
  for (int64_t outer = 0; outer < dims.outer; ++outer) {
    const float* run = x + (outer * dims.count + channel) * dims.inner;
    for (int64_t i = 0; i < dims.inner; ++i) total += term(run[i]);
  }
  return total / static_cast<double>(dims.outer * dims.inner);
}

/// The normalised value is (x - mean) * factor - excess. The last makes up for the rounding of the mean.
struct Moments {
  float mean = 0, variance = 0, factor = 0, excess = 0;
};

HWY_NOINLINE Moments precise_moments(const Channels& dims, int64_t channel, bool centred, double epsilon,
                                     const float* x) {
  const double mean = centred ? precise_mean(dims, channel, x, [](double v) { return v; }) : 0;
  const double variance = precise_mean(dims, channel, x, [mean](double v) { return (v - mean) * (v - mean); });
  const double factor = 1 / std::sqrt(variance + epsilon);
  const auto rounded = static_cast<float>(mean);
  return {rounded, static_cast<float>(variance), static_cast<float>(factor),
          static_cast<float>((mean - rounded) * factor)};
}

void normalize_range(const Channels& dims, Range range, double epsilon, const float* x, float* y, float* mean,
                     float* variance, float* factor) {
  for (int64_t c = range.begin; c < range.end; ++c) {
    Moments found{.mean = channel_mean(dims, c, [](Vector v) HWY_ATTR { return v; }, x)};
    const Vector rough = splat(found.mean);
    found.variance = channel_mean(dims, c, [&](Vector v) HWY_ATTR { return (v - rough) * (v - rough); }, x);
    found.factor = 1 / std::sqrt(found.variance + static_cast<float>(epsilon));
    if (!fits_float32(found.mean, found.factor)) found = precise_moments(dims, c, true, epsilon, x);
    mean[c] = found.mean;
    variance[c] = found.variance;
    if (factor != nullptr) factor[c] = found.factor;
    const Vector centre = splat(found.mean), scale = splat(found.factor), excess = splat(found.excess);
    map_channel(dims, c, y, [&](Vector v) HWY_ATTR { return hn::MulSub(v - centre, scale, excess); }, x);
  }
}

void gradient_range(const Channels& dims, Range range, const float* dy, const float* y, const float* factor,
                    float* dx) {
  for (int64_t c = range.begin; c < range.end; ++c) {
    const Vector level = splat(channel_mean(dims, c, [](Vector g) HWY_ATTR { return g; }, dy));
    const Vector slope = splat(channel_mean(dims, c, [](Vector g, Vector v) HWY_ATTR { return g * v; }, dy, y));
    const Vector scale = splat(factor[c]);
    map_channel(dims, c, dx, [&](Vector g, Vector v) HWY_ATTR { return (g - level - v * slope) * scale; }, dy, y);
  }
}

/// Rows go through each stage in groups, so that one need not wait for the sum and the square root of another.
constexpr int64_t kGroupRows = 8;

/// The mean of `term(x[i])` over a row.
template <class Term>
HWY_INLINE float row_mean(int64_t width, const Term& term, const float* x) {
  constexpr int64_t kBlock = 128 * kLanes;
  float total = 0;
  for (int64_t i = 0; i < width;) {
    const int64_t end = std::min(i + kBlock, width);
    Vector even = zero(), odd = zero();
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      even += term(load(x + i));
      odd += term(load(x + i + kLanes));
    }
    for (; i < end; i += kLanes)
      even += hn::IfThenElseZero(hn::FirstN(kFloats, end - i), term(load_up_to(x + i, end - i)));
    total += sum_lanes(even + odd);
  }
  return total / static_cast<float>(width);
}

BACKFLOW_KERNEL void layer_norm_range(const NormalizedRows& rows, Range range, double epsilon, const float* x,
                                      const float* scale, const float* bias, float* y, float* mean, float* factor) {
  const int64_t n = rows.width;
  for (int64_t first = range.begin; first < range.end; first += kGroupRows) {
    const int64_t end = std::min(first + kGroupRows, range.end);
    for (int64_t r = first; r < end; ++r) {
      mean[r] = rows.centred ? row_mean(n, [](Vector v) HWY_ATTR { return v; }, x + r * n) : 0;
    }
    for (int64_t r = first; r < end; ++r) {
      const Vector centre = splat(mean[r]);
      factor[r] = row_mean(n, [&](Vector v) HWY_ATTR { return (v - centre) * (v - centre); }, x + r * n);
    }
    map(
        end - first, factor + first,
        [&](Vector v) HWY_ATTR { return splat(1) / hn::Sqrt(v + splat(static_cast<float>(epsilon))); }, factor + first);
    for (int64_t r = first; r < end; ++r) {
      Moments found{.mean = mean[r], .factor = factor[r]};
      if (HWY_UNLIKELY(!fits_float32(found.mean, found.factor))) {
        found = precise_moments({.count = rows.count, .inner = n}, r, rows.centred, epsilon, x);
        mean[r] = found.mean;
        factor[r] = found.factor;
      }
      const Vector centre = splat(found.mean), by = splat(found.factor), excess = splat(found.excess);
      const auto shifted = [&](Vector v, Vector s, Vector b)
                               HWY_ATTR { return hn::MulAdd(hn::MulSub(v - centre, by, excess), s, b); };
      if (bias != nullptr) {
        map(n, y + r * n, shifted, x + r * n, scale, bias);
      } else {
        map(n, y + r * n, [&](Vector v, Vector s) HWY_ATTR { return shifted(v, s, zero()); }, x + r * n, scale);
      }
    }
  }
}

/// As in Moments. It is 0 if the given mean is not the row's own.
HWY_INLINE float excess_of(const NormalizedRows& rows, int64_t row, const LayerNormSources& from) {
  if (HWY_LIKELY(!rows.centred || fits_float32(from.mean[row], from.factor[row]))) return 0;
  const double mean = precise_mean({.count = rows.count, .inner = rows.width}, row, from.x, [](double v) { return v; });
  return static_cast<float>(mean) == from.mean[row] ? static_cast<float>((mean - from.mean[row]) * from.factor[row])
                                                    : 0;
}

/// `sums` has four runs of `stride` floats, a multiple of any vector's length. The first two get these rows' shares of
/// dscale and dbias. The others hold those of the latest rows, to keep the rounding error small.
BACKFLOW_KERNEL void layer_norm_gradient_range(const NormalizedRows& rows, Range range, const LayerNormSources& from,
                                               float* dx, float* sums, int64_t stride) {
  constexpr int64_t kBlockRows = 32 * kGroupRows;
  const int64_t n = rows.width;
  const float share = 1 / static_cast<float>(n);
  const float* const scale = from.scale;
  float* const dscale = sums + 2 * stride;
  float* const dbias = sums + 3 * stride;
  fill_floats(4 * stride, 0, sums);
  for (int64_t first = range.begin; first < range.end; first += kGroupRows) {
    const int64_t end = std::min(first + kGroupRows, range.end);
    float levels[kGroupRows], slopes[kGroupRows];
    for (int64_t r = first; r < end; ++r) {
      const Vector centre = splat(from.mean[r]), by = splat(from.factor[r]);
      const float excess = excess_of(rows, r, from);
      const float *dy = from.dy + r * n, *x = from.x + r * n;
      Vector level = zero(), slope = zero();
      for (int64_t i = 0; i < n; i += kLanes) {
        const Vector g = load_up_to(dy + i, n - i);
        const Vector along = g * hn::MulSub(load_up_to(x + i, n - i) - centre, by, splat(excess));
        const Vector s = load_up_to(scale + i, n - i);
        level = hn::MulAdd(g, s, level);
        slope = hn::MulAdd(along, s, slope);
        store(load(dscale + i) + along, dscale + i);
        store(load(dbias + i) + g, dbias + i);
      }
      const float mean_slope = sum_lanes(slope) * share;
      levels[r - first] = rows.centred ? sum_lanes(level) * share - excess * mean_slope : 0;
      slopes[r - first] = mean_slope * from.factor[r];
    }
    for (int64_t r = first; r < end; ++r) {
      const Vector centre = splat(from.mean[r]), by = splat(from.factor[r]);
      const Vector level = splat(levels[r - first]), slope = splat(slopes[r - first]);
      const auto projected = [&](Vector g, Vector v, Vector s)
                                 HWY_ATTR { return hn::NegMulAdd(v - centre, slope, g * s - level) * by; };
      map(n, dx + r * n, projected, from.dy + r * n, from.x + r * n, scale);
    }
    if (end == range.end || (end - range.begin) % kBlockRows == 0) {
      map(2 * stride, sums, [](Vector a, Vector b) HWY_ATTR { return a + b; }, sums, dscale);
      fill_floats(2 * stride, 0, dscale);
    }
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(normalize_range);
HWY_EXPORT(gradient_range);
HWY_EXPORT(layer_norm_range);
HWY_EXPORT(layer_norm_gradient_range);

void normalize(const Channels& channels, double epsilon, const float* x, float* y, float* mean, float* variance,
               float* factor) {
  for_ranges(channels.count, 3 * channels.outer * channels.count * channels.inner, 1, [&](Range range) {
    HWY_DYNAMIC_DISPATCH(normalize_range)(channels, range, epsilon, x, y, mean, variance, factor);
  });
}

void normalize_gradient(const Channels& channels, const float* dy, const float* y, const float* factor, float* dx) {
  for_ranges(channels.count, 3 * channels.outer * channels.count * channels.inner, 1,
             [&](Range range) { HWY_DYNAMIC_DISPATCH(gradient_range)(channels, range, dy, y, factor, dx); });
}

void layer_norm(const NormalizedRows& rows, double epsilon, const float* x, const float* scale, const float* bias,
                float* y, float* mean, float* factor) {
  for_ranges(rows.count, 3 * rows.count * rows.width, 1, [&](Range range) {
    HWY_DYNAMIC_DISPATCH(layer_norm_range)(rows, range, epsilon, x, scale, bias, y, mean, factor);
  });
}

void layer_norm_gradient(const NormalizedRows& rows, const LayerNormSources& from, float* dx, float* dscale,
                         float* dbias) {
  thread_local Scratch<float> scratch;
  const int64_t tasks = task_count(4 * rows.count * rows.width, rows.count);
  const int64_t stride = round_up(rows.width, kLineFloats);
  float* const sums = scratch.reserve(tasks * 4 * stride);
  parallel_for(tasks, [&](int64_t task) {
    const Range range = piece(rows.count, tasks, task);
    HWY_DYNAMIC_DISPATCH(layer_norm_gradient_range)(rows, range, from, dx, sums + task * 4 * stride, stride);
  });
  for (int64_t task = 1; task < tasks; ++task) {
    for (int64_t i = 0; i < 2 * stride; ++i) sums[i] += sums[task * 4 * stride + i];
  }
  std::copy_n(sums, rows.width, dscale);
  if (dbias != nullptr) std::copy_n(sums + stride, rows.width, dbias);
}

}  // namespace backflow::kernels
#endif
