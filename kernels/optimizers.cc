#include "kernels/optimizers.h"

#include <limits>

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/optimizers.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// Zero in place of anything that one more decay, or a small rate, could make denormal.
HWY_INLINE Vector flush(Vector moment, float least) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(moment), splat(least)), moment);
}

constexpr float kLeastVelocity = 0x1p-100f;
constexpr float kLeastSquare = 4 * std::numeric_limits<float>::min();

/// Without decay an infinite weight, such as a mask, must not turn its gradient into NaN.
HWY_INLINE Vector decayed(Vector gradient, float l2, Vector weight) {
  return l2 == 0 ? gradient : hn::MulAdd(splat(l2), weight, gradient);
}

void sgd_range(int64_t count, float rate, float l2, const float* g, float* w) {
  map(
      count, w,
      [rate, l2](Vector gradient, Vector weight)
          HWY_ATTR { return hn::NegMulAdd(splat(rate), decayed(gradient, l2, weight), weight); },
      g, w);
}

void momentum_range(int64_t count, float rate, float momentum, float l2, const float* g, float* v, float* w) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    const Vector weight = load_up_to(w + i, left);
    const Vector gradient = decayed(load_up_to(g + i, left), l2, weight);
    const Vector velocity = flush(hn::MulAdd(splat(momentum), load_up_to(v + i, left), gradient), kLeastVelocity);
    store_up_to(velocity, v + i, left);
    store_up_to(hn::NegMulAdd(splat(rate), velocity, weight), w + i, left);
  }
}

void adagrad_range(int64_t count, float rate, float epsilon, float l2, const float* g, float* s, float* w) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    const Vector weight = load_up_to(w + i, left);
    const Vector gradient = decayed(load_up_to(g + i, left), l2, weight);
    const Vector squares = hn::MulAdd(gradient, gradient, load_up_to(s + i, left));
    store_up_to(squares, s + i, left);
    store_up_to(hn::NegMulAdd(splat(rate), gradient / (hn::Sqrt(squares) + splat(epsilon)), weight), w + i, left);
  }
}

HWY_INLINE Vector clamp(Vector x, float limit) { return at_most(at_least(x, splat(-limit)), splat(limit)); }

double squares_range(int64_t count, float limit, const float* g) {
  constexpr int64_t kBlock = 1024;  // Short enough for sums in float32.
  double total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t end = std::min(first + kBlock, count);
    Vector sums = zero();
    for (int64_t i = first; i < end; i += kLanes) {
      const Vector x = clamp(load_up_to(g + i, end - i), limit);
      sums = hn::MulAdd(x, x, sums);
    }
    if (const float sum = sum_lanes(sums); sum <= std::numeric_limits<float>::max()) {
      total += sum;
      continue;
    }
    for (int64_t i = first; i < end; ++i) {
      const double x = std::clamp(g[i], -limit, limit);
      total += x * x;
    }
  }
  return total;
}

void scale_range(int64_t count, float limit, float factor, float* g) {
  map(count, g, [limit, factor](Vector x) HWY_ATTR { return clamp(x, limit) * splat(factor); }, g);
}

void adam_range(int64_t count, const AdamStep& step, float l2, const float* g, float* m, float* v, float* w) {
  const Vector beta1 = splat(step.beta1), beta2 = splat(step.beta2), epsilon = splat(step.epsilon);
  const Vector rate = splat(step.rate / step.correction1), unbias = splat(1 / step.correction2);
  const Vector kept = splat(1 - step.rate * step.weight_decay);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    const Vector weight = load_up_to(w + i, left);
    const Vector gradient = decayed(load_up_to(g + i, left), l2, weight);
    const Vector mean =
        flush(hn::MulAdd(beta1, load_up_to(m + i, left), (splat(1) - beta1) * gradient), kLeastVelocity);
    const Vector square =
        flush(hn::MulAdd(beta2, load_up_to(v + i, left), (splat(1) - beta2) * gradient * gradient), kLeastSquare);
    store_up_to(mean, m + i, left);
    store_up_to(square, v + i, left);
    const Vector direction = mean / (hn::Sqrt(square * unbias) + epsilon);
    store_up_to(hn::NegMulAdd(rate, direction, weight * kept), w + i, left);
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(sgd_range);
HWY_EXPORT(momentum_range);
HWY_EXPORT(adagrad_range);
HWY_EXPORT(adam_range);
HWY_EXPORT(squares_range);
HWY_EXPORT(scale_range);

void sgd_update(int64_t count, float rate, const float* g, float* w, float l2) {
  for_ranges(count, count, kLineFloats,
             [&](Range r) { HWY_DYNAMIC_DISPATCH(sgd_range)(r.size(), rate, l2, g + r.begin, w + r.begin); });
}

void momentum_update(int64_t count, float rate, float momentum, const float* g, float* v, float* w, float l2) {
  for_ranges(count, 2 * count, kLineFloats, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(momentum_range)(r.size(), rate, momentum, l2, g + r.begin, v + r.begin, w + r.begin);
  });
}

void adagrad_update(int64_t count, float rate, float epsilon, const float* g, float* s, float* w, float l2) {
  for_ranges(count, 4 * count, kLineFloats, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(adagrad_range)(r.size(), rate, epsilon, l2, g + r.begin, s + r.begin, w + r.begin);
  });
}

void adam_update(int64_t count, const AdamStep& step, const float* g, float* m, float* v, float* w, float l2) {
  for_ranges(count, 6 * count, kLineFloats, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(adam_range)(r.size(), step, l2, g + r.begin, m + r.begin, v + r.begin, w + r.begin);
  });
}

double clamped_squares(int64_t count, float limit, const float* g) {
  return HWY_DYNAMIC_DISPATCH(squares_range)(count, limit, g);
}

void clamp_and_scale(int64_t count, float limit, float factor, float* g) {
  for_ranges(count, count, kLineFloats,
             [&](Range r) { HWY_DYNAMIC_DISPATCH(scale_range)(r.size(), limit, factor, g + r.begin); });
}

}  // namespace backflow::kernels
#endif
