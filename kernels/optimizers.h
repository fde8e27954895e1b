// Parameter updates, in place, on float or double. Each first adds `l2 * w` to the gradient. Decaying moments become
// zero where they would be denormal, which is slow. The settings are rounded to the type of the weights.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// w -= rate * g
template <class T>
void sgd_update(int64_t count, double rate, const T* g, T* w, double l2 = 0);

/// v = momentum * v + g;  w -= rate * v
template <class T>
void momentum_update(int64_t count, double rate, double momentum, const T* g, T* v, T* w, double l2 = 0);

/// s += g * g;  w -= rate * g / (sqrt(s) + epsilon)
template <class T>
void adagrad_update(int64_t count, double rate, double epsilon, const T* g, T* s, T* w, double l2 = 0);

struct AdamStep {
  double rate = 0, beta1 = 0, beta2 = 0, epsilon = 0, weight_decay = 0;
  double correction1 = 1, correction2 = 1;  ///< 1 - beta^t
};

/// m = beta1 * m + (1 - beta1) * g;  v = beta2 * v + (1 - beta2) * g * g;
/// w = w * (1 - rate * weight_decay) - rate * (m / correction1) / (sqrt(v / correction2) + epsilon)
template <class T>
void adam_update(int64_t count, const AdamStep& step, const T* g, T* m, T* v, T* w, double l2 = 0);

/// The sum of the squares of the elements, once each is brought within `limit` of zero. It does not overflow.
template <class T>
double clamped_squares(int64_t count, double limit, const T* g);

/// g = factor * clamp(g, -limit, limit). NaN stays.
template <class T>
void clamp_and_scale(int64_t count, double limit, double factor, T* g);

}  // namespace backflow::kernels
