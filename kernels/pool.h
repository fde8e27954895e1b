// Two-dimensional pooling. Outputs are overwritten, and may not overlap inputs.
#pragma once

#include <cstdint>

#include "kernels/window.h"

namespace backflow::kernels {

/// x is [planes, height.input, width.input] and y is [planes, height.output, width.output].
struct Pool {
  int64_t planes = 0;  ///< Batch times channels.
  WindowAxis height, width;
};

/// A NaN counts as the maximum. A window that holds only padding gives minus infinity.
void max_pool(const Pool& pool, const float* x, float* y);

/// Each dy goes to the first maximum of its window, in row-major order. With `through_relu`, x is the output of a
/// relu and dx is the gradient of that relu's input: zero unless x > 0.
void max_pool_gradient(const Pool& pool, const float* x, const float* dy, float* dx, bool through_relu = false);

/// With `count_padding` the divisor includes the taps in the padding, but never those that overhang `pad_end`.
/// A window with no tap to count gives 0.
void average_pool(const Pool& pool, bool count_padding, const float* x, float* y);
void average_pool_gradient(const Pool& pool, bool count_padding, const float* dy, float* dx);

}  // namespace backflow::kernels
