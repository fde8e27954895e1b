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

void normalize_range(const Channels& dims, Range range, float epsilon, const float* x, float* y, float* mean,
                     float* variance) {
  for (int64_t c = range.begin; c < range.end; ++c) {
    mean[c] = channel_mean(dims, c, [](Vector v) HWY_ATTR { return v; }, x);
    const Vector centre = splat(mean[c]);
    variance[c] = channel_mean(dims, c, [&](Vector v) HWY_ATTR { return (v - centre) * (v - centre); }, x);
    const Vector scale = splat(1 / std::sqrt(variance[c] + epsilon));
    map_channel(dims, c, y, [&](Vector v) HWY_ATTR { return (v - centre) * scale; }, x);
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

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(normalize_range);
HWY_EXPORT(gradient_range);

void normalize(const Channels& channels, float epsilon, const float* x, float* y, float* mean, float* variance) {
  for_ranges(channels.count, 3 * channels.outer * channels.count * channels.inner, 1, [&](Range range) {
    HWY_DYNAMIC_DISPATCH(normalize_range)(channels, range, epsilon, x, y, mean, variance);
  });
}

void normalize_gradient(const Channels& channels, const float* dy, const float* y, const float* factor, float* dx) {
  for_ranges(channels.count, 3 * channels.outer * channels.count * channels.inner, 1,
             [&](Range range) { HWY_DYNAMIC_DISPATCH(gradient_range)(channels, range, dy, y, factor, dx); });
}

}  // namespace backflow::kernels
#endif
