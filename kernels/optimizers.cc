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

void sgd_range(int64_t count, float rate, const float* g, float* w) {
  map(
      count, w,
      [rate](Vector gradient, Vector weight) HWY_ATTR { return hn::NegMulAdd(splat(rate), gradient, weight); }, g, w);
}

void momentum_range(int64_t count, float rate, float momentum, const float* g, float* v, float* w) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    const Vector velocity =
        flush(hn::MulAdd(splat(momentum), load_up_to(v + i, left), load_up_to(g + i, left)), kLeastVelocity);
    store_up_to(velocity, v + i, left);
    store_up_to(hn::NegMulAdd(splat(rate), velocity, load_up_to(w + i, left)), w + i, left);
  }
}

void adam_range(int64_t count, const AdamStep& step, const float* g, float* m, float* v, float* w) {
  const Vector beta1 = splat(step.beta1), beta2 = splat(step.beta2), epsilon = splat(step.epsilon);
  const Vector rate = splat(step.rate / step.correction1), unbias = splat(1 / step.correction2);
  const Vector kept = splat(1 - step.rate * step.weight_decay);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    const Vector gradient = load_up_to(g + i, left);
    const Vector mean =
        flush(hn::MulAdd(beta1, load_up_to(m + i, left), (splat(1) - beta1) * gradient), kLeastVelocity);
    const Vector square =
        flush(hn::MulAdd(beta2, load_up_to(v + i, left), (splat(1) - beta2) * gradient * gradient), kLeastSquare);
    store_up_to(mean, m + i, left);
    store_up_to(square, v + i, left);
    const Vector direction = mean / (hn::Sqrt(square * unbias) + epsilon);
    store_up_to(hn::NegMulAdd(rate, direction, load_up_to(w + i, left) * kept), w + i, left);
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(sgd_range);
HWY_EXPORT(momentum_range);
HWY_EXPORT(adam_range);

void sgd_update(int64_t count, float rate, const float* g, float* w) {
  for_ranges(count, count, kLineFloats,
             [&](Range r) { HWY_DYNAMIC_DISPATCH(sgd_range)(r.size(), rate, g + r.begin, w + r.begin); });
}

void momentum_update(int64_t count, float rate, float momentum, const float* g, float* v, float* w) {
  for_ranges(count, 2 * count, kLineFloats, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(momentum_range)(r.size(), rate, momentum, g + r.begin, v + r.begin, w + r.begin);
  });
}

void adam_update(int64_t count, const AdamStep& step, const float* g, float* m, float* v, float* w) {
  for_ranges(count, 6 * count, kLineFloats, [&](Range r) {
    HWY_DYNAMIC_DISPATCH(adam_range)(r.size(), step, g + r.begin, m + r.begin, v + r.begin, w + r.begin);
  });
}

}  // namespace backflow::kernels
#endif
