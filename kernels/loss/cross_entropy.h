// The softmax of one long row of float or double, in two halves, so that only two numbers need be kept between them.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// softmax(x) = exp(x - top) / total. The total is at least 1, or NaN.
template <class T>
struct SoftmaxScale {
  T top, total;
};

/// Meanwhile it fetches the row `next` into the cache.
template <class T>
SoftmaxScale<T> softmax_scale(int64_t n, const T* x, const T* next);

/// y = weight * (softmax(x), less 1 at the label). `y` may be `x`.
template <class T>
void softmax_error(int64_t n, const T* x, SoftmaxScale<T> scale, int64_t label, T weight, T* y);

}  // namespace backflow::kernels
