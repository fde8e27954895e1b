#include "kernels/nhwc/normalize.h"

#include <algorithm>
#include <cmath>

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nhwc/normalize.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// A vector of channels in a few rows, so few that memory is still read almost in order.
struct Strip {
  template <class F>
  HWY_INLINE void for_rows(const F& f) const {
    for (int64_t at = begin + channel; at < end; at += stride) f(at);
  }
  [[nodiscard]] HWY_INLINE Vector read(const float* tensor, int64_t at) const { return load_up_to(tensor + at, left); }
  [[nodiscard]] HWY_INLINE Vector of_channels(const float* vector, float otherwise = 0) const {
    return vector == nullptr ? splat(otherwise) : read(vector, channel);
  }

  int64_t begin, end, stride, channel, left;
};

template <class F>
BACKFLOW_KERNEL void for_strips(int64_t channels, Range rows, const F& function) {
  constexpr int64_t kStripRows = 8;
  const F f = function;  // A copy that stores cannot alias.
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    const int64_t begin = top * channels, end = std::min(top + kStripRows, rows.end) * channels;
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes) f(Strip{begin, end, channels, c, kLanes});
    if (c < channels) f(Strip{begin, end, channels, c, channels - c});
  }
}

template <class F>
void for_all_strips(const ChannelColumns& size, const F& f) {
  for_ranges(size.rows, 2 * size.rows * size.channels, 1,
             [&](Range rows) HWY_ATTR { for_strips(size.channels, rows, f); });
}

/// Two sums for each channel, one list after the other, which last until this thread asks again. `add(strip, first,
/// second)` adds a strip's terms. They are carried in float64 from one block of rows to the next.
template <class Add>
const double* sum_channels(const ChannelColumns& size, const Add& add) {
  constexpr int64_t kBlockRows = 256;
  const int64_t channels = size.channels, padded = round_up(channels, kLineFloats);
  const int64_t tasks = task_count(size.rows * channels, size.rows);
  thread_local Scratch<double> all;
  double* const totals = all.reserve(tasks * 2 * padded);
  std::fill_n(totals, tasks * 2 * padded, 0);
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    thread_local Scratch<float> scratch;
    float* const sums = scratch.reserve(2 * padded);
    double* const own = totals + task * 2 * padded;
    const Range rows = piece(size.rows, tasks, task);
    for (int64_t top = rows.begin; top < rows.end; top += kBlockRows) {
      fill_floats(2 * padded, 0, sums);
      for_strips(channels, {top, std::min(top + kBlockRows, rows.end)}, [=](const Strip& strip) HWY_ATTR {
        Vector first = zero(), second = zero();
        add(strip, first, second);
        store(load(sums + strip.channel) + first, sums + strip.channel);
        store(load(sums + padded + strip.channel) + second, sums + padded + strip.channel);
      });
      for (int64_t c = 0; c < channels; ++c) {
        own[c] += sums[c];
        own[channels + c] += sums[padded + c];
      }
    }
  });
  for (int64_t task = 1; task < tasks; ++task) {
    for (int64_t i = 0; i < 2 * channels; ++i) totals[i] += totals[task * 2 * padded + i];
  }
  return totals;
}

struct Spread {
  double mean, variance;
};

Spread precise_spread(const ChannelColumns& size, const float* column) {
  const auto average = [&](const auto& term) {
    double total = 0;
    for (int64_t i = 0; i < size.rows; ++i) total += term(column[i * size.channels]);
    return total / static_cast<double>(size.rows);
  };
  const double mean = average([](double v) { return v; });
  return {mean, average([mean](double v) { return (v - mean) * (v - mean); })};
}

/// The means of some rows that are scattered over the matrix.
void guess_means(const ChannelColumns& size, const float* x, float* guesses) {
  constexpr int64_t kSample = 16, kPrime = 1'000'003;
  fill_floats(size.channels, 0, guesses);
  for (int64_t i = 1; i <= kSample; ++i) {
    map(
        size.channels, guesses, [](Vector sum, Vector v) HWY_ATTR { return hn::MulAdd(v, splat(1.0F / kSample), sum); },
        guesses, x + i * kPrime % size.rows * size.channels);
  }
}

/// One pass sums the distances from a guess of the mean, and their squares. If a guess was so poor that those cancel,
/// a second pass starts from the means that the first found.
void find_moments(const ChannelColumns& size, double epsilon, const float* x, float* moments, float* mean,
                  float* variance, float* factor) {
  const int64_t channels = size.channels;
  const auto distances = [&]() HWY_ATTR {
    return sum_channels(size, [=](const Strip& strip, Vector& sum, Vector& squares) HWY_ATTR {
      const Vector centre = strip.of_channels(mean);
      strip.for_rows([&](int64_t at) HWY_ATTR {
        const Vector distance = strip.read(x, at) - centre;
        sum += distance;
        squares = hn::MulAdd(distance, distance, squares);
      });
    });
  };
  guess_means(size, x, mean);
  const double* sums = distances();
  const auto spread_of = [&](int64_t c) {
    const double offset = sums[c] / static_cast<double>(size.rows);
    return Spread{mean[c] + offset, sums[channels + c] / static_cast<double>(size.rows) - offset * offset};
  };
  const auto cancels = [&](int64_t c) {
    const Spread found = spread_of(c);
    return (found.mean - mean[c]) * (found.mean - mean[c]) > 4 * found.variance;
  };
  bool any_cancels = false;
  for (int64_t c = 0; c < channels; ++c) any_cancels |= cancels(c);
  if (any_cancels) {
    for (int64_t c = 0; c < channels; ++c) mean[c] = static_cast<float>(spread_of(c).mean);
    sums = distances();
  }

  for (int64_t c = 0; c < channels; ++c) {
    Spread found = spread_of(c);
    const bool is_in_range = found.variance + epsilon > 1e-30 && found.variance + epsilon < 1e30;
    if (!is_in_range || cancels(c)) found = precise_spread(size, x + c);
    const double inverse = 1 / std::sqrt(found.variance + epsilon);
    moments[c] = mean[c] = static_cast<float>(found.mean);
    moments[channels + c] = factor[c] = static_cast<float>(inverse);
    moments[2 * channels + c] = static_cast<float>((found.mean - mean[c]) * inverse);
    variance[c] = static_cast<float>(found.variance);
  }
}

/// A normalisation's numbers for one strip.
struct Normalizer {
  HWY_INLINE Normalizer(const Normalization& of, const Strip& strip)
      : mean(strip.of_channels(of.moments)),
        factor(strip.of_channels(of.moments + strip.stride)),
        excess(strip.of_channels(of.moments + 2 * strip.stride)),
        scale(strip.of_channels(of.scale, 1)),
        bias(strip.of_channels(of.bias, -0.0F)),
        is_gated(of.bias != nullptr) {}

  [[nodiscard]] HWY_INLINE Vector normalized(Vector x) const { return hn::MulSub(x - mean, factor, excess); }
  [[nodiscard]] HWY_INLINE Vector shifted(Vector y) const { return hn::MulAdd(y, scale, bias); }
  [[nodiscard]] HWY_INLINE Vector gated(Vector gradient, Vector y) const {
    return is_gated ? hn::IfThenElseZero(hn::Gt(shifted(y), zero()), gradient) : gradient;
  }

  Vector mean, factor;
  Vector excess;  ///< It makes up for the rounding of the mean.
  Vector scale, bias;
  bool is_gated;
};

void normalize_columns(const ChannelColumns& size, const Normalization& of, const float* addend, bool rectify,
                       float* y) {
  for_all_strips(size, [=](const Strip& strip) HWY_ATTR {
    const Normalizer by(of, strip);
    strip.for_rows([&](int64_t at) HWY_ATTR {
      Vector v = by.shifted(by.normalized(strip.read(of.x, at)));
      if (addend != nullptr) v += strip.read(addend, at);
      store_up_to(rectify ? relu(v) : v, y + at, strip.left);
    });
  });
}

void sum_gradients(const ChannelColumns& size, const Normalization& of, const float* dy, float* dbias, float* dscale) {
  const double* const sums = sum_channels(size, [=](const Strip& strip, Vector& sum, Vector& products) HWY_ATTR {
    const Normalizer by(of, strip);
    strip.for_rows([&](int64_t at) HWY_ATTR {
      const Vector y = by.normalized(strip.read(of.x, at)), gradient = by.gated(strip.read(dy, at), y);
      sum += gradient;
      products = hn::MulAdd(gradient, y, products);
    });
  });
  std::copy_n(sums, size.channels, dbias);
  std::copy_n(sums + size.channels, size.channels, dscale);
}

void project_gradients(const ChannelColumns& size, const Normalization& of, const float* dy, const float* dbias,
                       const float* dscale, float* dx) {
  const auto count = static_cast<float>(size.rows);
  for_all_strips(size, [=](const Strip& strip) HWY_ATTR {
    const Normalizer by(of, strip);
    const Vector level = strip.of_channels(dbias) / splat(count), slope = strip.of_channels(dscale) / splat(count);
    strip.for_rows([&](int64_t at) HWY_ATTR {
      const Vector y = by.normalized(strip.read(of.x, at)), gradient = by.gated(strip.read(dy, at), y);
      store_up_to(hn::NegMulAdd(y, slope, gradient - level) * by.scale * by.factor, dx + at, strip.left);
    });
  });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(find_moments);
HWY_EXPORT(normalize_columns);
HWY_EXPORT(sum_gradients);
HWY_EXPORT(project_gradients);

void channel_moments(const ChannelColumns& size, double epsilon, const float* x, float* moments, float* mean,
                     float* variance, float* factor) {
  HWY_DYNAMIC_DISPATCH(find_moments)(size, epsilon, x, moments, mean, variance, factor);
}

void apply_normalization(const ChannelColumns& size, const Normalization& of, const float* addend, bool relu,
                         float* y) {
  HWY_DYNAMIC_DISPATCH(normalize_columns)(size, of, addend, relu, y);
}

void normalization_sums(const ChannelColumns& size, const Normalization& of, const float* dy, float* dbias,
                        float* dscale) {
  HWY_DYNAMIC_DISPATCH(sum_gradients)(size, of, dy, dbias, dscale);
}

void normalization_gradient(const ChannelColumns& size, const Normalization& of, const float* dy, const float* dbias,
                            const float* dscale, float* dx) {
  HWY_DYNAMIC_DISPATCH(project_gradients)(size, of, dy, dbias, dscale, dx);
}

}  // namespace backflow::kernels
#endif
