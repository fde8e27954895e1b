// Two-dimensional convolution. Outputs are overwritten, and may not overlap inputs.
#pragma once

#include <cstdint>

#include "kernels/window.h"

namespace backflow::kernels {

/// x is [batch, in_channels, height.input, width.input], y is [batch, out_channels, height.output, width.output],
/// and w is [out_channels, in_channels / groups, height.kernel, width.kernel].
struct Conv {
  int64_t batch = 0, in_channels = 0, out_channels = 0, groups = 1;
  WindowAxis height, width;
};

/// Whether it has many groups of so few channels that a vector had better take one channel of each.
bool is_narrow(const Conv& conv);

/// `bias` is [out_channels], or null.
void conv_forward(const Conv& conv, const float* x, const float* w, const float* bias, float* y);

void conv_input_gradient(const Conv& conv, const float* dy, const float* w, float* dx);

/// `dbias` is [out_channels], or null. It costs little here, where dy is already in the cache.
void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dw, float* dbias = nullptr);

}  // namespace backflow::kernels
