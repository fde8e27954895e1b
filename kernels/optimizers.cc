#include "kernels/optimizers.h"

#include <limits>

#include "kernels/both_floats.h"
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
template <class T>
HWY_INLINE VectorOf<T> flush(VectorOf<T> moment, T least) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(moment), splat<T>(least)), moment);
}

template <class T>
constexpr T kLeastVelocity = 0x1p26F * std::numeric_limits<T>::min();
template <class T>
constexpr T kLeastSquare = 4 * std::numeric_limits<T>::min();

/// Without decay an infinite weight, such as a mask, must not turn its gradient into NaN.
template <class T>
HWY_INLINE VectorOf<T> decayed(VectorOf<T> gradient, T l2, VectorOf<T> weight) {
  return l2 == 0 ? gradient : hn::MulAdd(splat<T>(l2), weight, gradient);
}

template <class T>
void sgd_range(int64_t count, T rate, T l2, const T* g, T* w) {
  map(
      count, w,
      [rate, l2](VectorOf<T> gradient, VectorOf<T> weight)
          HWY_ATTR { return hn::NegMulAdd(splat<T>(rate), decayed(gradient, l2, weight), weight); },
      g, w);
}

template <class T>
void momentum_range(int64_t count, T rate, T momentum, T l2, const T* g, T* v, T* w) {
  for (int64_t i = 0; i < count; i += kLanesOf<T>) {
    const int64_t left = count - i;
    const VectorOf<T> weight = load_up_to(w + i, left);
    const VectorOf<T> gradient = decayed(load_up_to(g + i, left), l2, weight);
    const VectorOf<T> velocity =
        flush(hn::MulAdd(splat<T>(momentum), load_up_to(v + i, left), gradient), kLeastVelocity<T>);
    store_up_to(velocity, v + i, left);
    store_up_to(hn::NegMulAdd(splat<T>(rate), velocity, weight), w + i, left);
  }
}

template <class T>
void adagrad_range(int64_t count, T rate, T epsilon, T l2, const T* g, T* s, T* w) {
  for (int64_t i = 0; i < count; i += kLanesOf<T>) {
    const int64_t left = count - i;
    const VectorOf<T> weight = load_up_to(w + i, left);
    const VectorOf<T> gradient = decayed(load_up_to(g + i, left), l2, weight);
    const VectorOf<T> squares = hn::MulAdd(gradient, gradient, load_up_to(s + i, left));
    store_up_to(squares, s + i, left);
    store_up_to(hn::NegMulAdd(splat<T>(rate), gradient / (hn::Sqrt(squares) + splat<T>(epsilon)), weight), w + i, left);
  }
}

template <class T>
HWY_INLINE VectorOf<T> clamp(VectorOf<T> x, T limit) {
  return at_most(at_least(x, splat<T>(-limit)), splat<T>(limit));
}

template <class T>
double squares_range(int64_t count, T limit, const T* g) {
  constexpr int64_t kBlock = 1024;  // Short enough for sums in float32.
  double total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t end = std::min(first + kBlock, count);
    VectorOf<T> sums = zero<T>();
    for (int64_t i = first; i < end; i += kLanesOf<T>) {
      const VectorOf<T> x = clamp(load_up_to(g + i, end - i), limit);
      sums = hn::MulAdd(x, x, sums);
    }
    if (const T sum = sum_lanes(sums); sum <= std::numeric_limits<T>::max()) {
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

template <class T>
void scale_range(int64_t count, T limit, T factor, T* g) {
  map(count, g, [limit, factor](VectorOf<T> x) HWY_ATTR { return clamp(x, limit) * splat<T>(factor); }, g);
}

template <class T>
void adam_range(int64_t count, const AdamStep& step, T l2, const T* g, T* m, T* v, T* w) {
  const VectorOf<T> beta1 = splat<T>(T(step.beta1)), beta2 = splat<T>(T(step.beta2)),
                    epsilon = splat<T>(T(step.epsilon));
  const VectorOf<T> rate = splat<T>(T(step.rate) / T(step.correction1)), unbias = splat<T>(1 / T(step.correction2));
  const VectorOf<T> kept = splat<T>(1 - T(step.rate) * T(step.weight_decay));
  for (int64_t i = 0; i < count; i += kLanesOf<T>) {
    const int64_t left = count - i;
    const VectorOf<T> weight = load_up_to(w + i, left);
    const VectorOf<T> gradient = decayed(load_up_to(g + i, left), l2, weight);
    const VectorOf<T> mean =
        flush(hn::MulAdd(beta1, load_up_to(m + i, left), (splat<T>(1) - beta1) * gradient), kLeastVelocity<T>);
    const VectorOf<T> square =
        flush(hn::MulAdd(beta2, load_up_to(v + i, left), (splat<T>(1) - beta2) * gradient * gradient), kLeastSquare<T>);
    store_up_to(mean, m + i, left);
    store_up_to(square, v + i, left);
    const VectorOf<T> direction = mean / (hn::Sqrt(square * unbias) + epsilon);
    store_up_to(hn::NegMulAdd(rate, direction, weight * kept), w + i, left);
  }
}

BACKFLOW_FOR_BOTH_FLOATS(sgd_range);
BACKFLOW_FOR_BOTH_FLOATS(momentum_range);
BACKFLOW_FOR_BOTH_FLOATS(adagrad_range);
BACKFLOW_FOR_BOTH_FLOATS(adam_range);
BACKFLOW_FOR_BOTH_FLOATS(squares_range);
BACKFLOW_FOR_BOTH_FLOATS(scale_range);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(sgd_range);
BACKFLOW_EXPORT_BOTH_FLOATS(momentum_range);
BACKFLOW_EXPORT_BOTH_FLOATS(adagrad_range);
BACKFLOW_EXPORT_BOTH_FLOATS(adam_range);
BACKFLOW_EXPORT_BOTH_FLOATS(squares_range);
BACKFLOW_EXPORT_BOTH_FLOATS(scale_range);

template <class T>
void sgd_update(int64_t count, double rate, const T* g, T* w, double l2) {
  for_ranges(count, count, kLineOf<T>,
             [&](Range r) { BACKFLOW_DISPATCH(T, sgd_range)(r.size(), T(rate), T(l2), g + r.begin, w + r.begin); });
}

template <class T>
void momentum_update(int64_t count, double rate, double momentum, const T* g, T* v, T* w, double l2) {
  for_ranges(count, 2 * count, kLineOf<T>, [&](Range r) {
    BACKFLOW_DISPATCH(T, momentum_range)(r.size(), T(rate), T(momentum), T(l2), g + r.begin, v + r.begin, w + r.begin);
  });
}

template <class T>
void adagrad_update(int64_t count, double rate, double epsilon, const T* g, T* s, T* w, double l2) {
  for_ranges(count, 4 * count, kLineOf<T>, [&](Range r) {
    BACKFLOW_DISPATCH(T, adagrad_range)(r.size(), T(rate), T(epsilon), T(l2), g + r.begin, s + r.begin, w + r.begin);
  });
}

template <class T>
void adam_update(int64_t count, const AdamStep& step, const T* g, T* m, T* v, T* w, double l2) {
  for_ranges(count, 6 * count, kLineOf<T>, [&](Range r) {
    BACKFLOW_DISPATCH(T, adam_range)(r.size(), step, T(l2), g + r.begin, m + r.begin, v + r.begin, w + r.begin);
  });
}

template <class T>
double clamped_squares(int64_t count, double limit, const T* g) {
  return BACKFLOW_DISPATCH(T, squares_range)(count, T(limit), g);
}

template <class T>
void clamp_and_scale(int64_t count, double limit, double factor, T* g) {
  for_ranges(count, count, kLineOf<T>,
             [&](Range r) { BACKFLOW_DISPATCH(T, scale_range)(r.size(), T(limit), T(factor), g + r.begin); });
}

BACKFLOW_INSTANTIATE(sgd_update);
BACKFLOW_INSTANTIATE(momentum_update);
BACKFLOW_INSTANTIATE(adagrad_update);
BACKFLOW_INSTANTIATE(adam_update);
BACKFLOW_INSTANTIATE(clamped_squares);
BACKFLOW_INSTANTIATE(clamp_and_scale);

}  // namespace backflow::kernels
#endif
