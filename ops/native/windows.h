// Convolution and pooling of floats with any geometry: for float64, for three axes, and for whatever else the tuned
// kernels do not take. No tensor is empty.
#pragma once

#include "ops/window.h"

namespace backflow::native {

/// Which of x, w and y a convolution's kernel gives, from the other two.
enum class ConvResult : uint8_t { kOutput, kInputGradient, kWeightGradient };

struct ConvShape {
  Window window;
  int64_t batch, groups;
  int64_t channels, filters;  ///< In each group.
  bool has_bias;              ///< As an input, or as a gradient to give.
};

Kernel conv_kernel(DType dtype, const ConvShape& conv, ConvResult result);

/// Each does what the primitive of its name does.
enum class PoolResult : uint8_t { kMax, kMaxGradient, kMaxReluGradient, kMaxSelect, kAverage, kAverageGradient };

/// Over `planes` channels of all examples together. Only the first of equal maxima wins.
Kernel pool_kernel(DType dtype, const Window& window, int64_t planes, bool count_padding, PoolResult result);

}  // namespace backflow::native
