// Parameter updates, in place. Each first adds `l2 * w` to the gradient. Decaying moments become zero where they would
// be denormal, which is slow.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// w -= rate * g
void sgd_update(int64_t count, float rate, const float* g, float* w, float l2 = 0);

/// v = momentum * v + g;  w -= rate * v
void momentum_update(int64_t count, float rate, float momentum, const float* g, float* v, float* w, float l2 = 0);

/// s += g * g;  w -= rate * g / (sqrt(s) + epsilon)
void adagrad_update(int64_t count, float rate, float epsilon, const float* g, float* s, float* w, float l2 = 0);

struct AdamStep {
  float rate = 0, beta1 = 0, beta2 = 0, epsilon = 0, weight_decay = 0;
  float correction1 = 1, correction2 = 1;  ///< 1 - beta^t
};

/// m = beta1 * m + (1 - beta1) * g;  v = beta2 * v + (1 - beta2) * g * g;
/// w = w * (1 - rate * weight_decay) - rate * (m / correction1) / (sqrt(v / correction2) + epsilon)
void adam_update(int64_t count, const AdamStep& step, const float* g, float* m, float* v, float* w, float l2 = 0);

/// The sum of the squares of the elements, once each is brought within `limit` of zero. It does not overflow.
double clamped_squares(int64_t count, float limit, const float* g);

/// g = factor * clamp(g, -limit, limit). NaN stays.
void clamp_and_scale(int64_t count, float limit, float factor, float* g);

}  // namespace backflow::kernels
