// Softmax over the rows of a [rows, n] matrix. The output may be the same memory as an input.
#pragma once

#include <cstdint>

namespace backflow::kernels {

void softmax(int64_t rows, int64_t n, const float* x, float* y);
void log_softmax(int64_t rows, int64_t n, const float* x, float* y);

// A row of dy that is all 0 gives zeros, even if y is NaN there.

/// dx = y * (dy - sum(dy * y)), where y came from softmax().
void softmax_gradient(int64_t rows, int64_t n, const float* y, const float* dy, float* dx);
/// dx = dy - exp(y) * sum(dy), where y came from log_softmax().
void log_softmax_gradient(int64_t rows, int64_t n, const float* y, const float* dy, float* dx);

}  // namespace backflow::kernels
