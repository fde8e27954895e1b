// Softmax of float or double along the middle axis of [outer, n, inner]. The output may be the same memory as an input.
#pragma once

#include <cstdint>

namespace backflow::kernels {

template <class T>
void softmax(int64_t outer, int64_t n, int64_t inner, const T* x, T* y);
template <class T>
void log_softmax(int64_t outer, int64_t n, int64_t inner, const T* x, T* y);

// A line of dy that is all 0 gives zeros, even if y is NaN there.

/// dx = y * (dy - sum(dy * y)), where y came from softmax().
template <class T>
void softmax_gradient(int64_t outer, int64_t n, int64_t inner, const T* y, const T* dy, T* dx);
/// dx = dy - exp(y) * sum(dy), where y came from log_softmax().
template <class T>
void log_softmax_gradient(int64_t outer, int64_t n, int64_t inner, const T* y, const T* dy, T* dx);

}  // namespace backflow::kernels
