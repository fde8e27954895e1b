// Bringing each channel of a tensor to mean 0 and variance 1.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// A tensor seen as [outer, count, inner]. A channel is all that has one index along the middle axis, and is not empty.
struct Channels {
  int64_t outer = 1, count = 0, inner = 1;
};

/// y = (x - mean) / sqrt(variance + epsilon). `mean` and `variance` get one number for each channel.
void normalize(const Channels& channels, float epsilon, const float* x, float* y, float* mean, float* variance);

/// dx = factor * (dy - mean(dy) - y * mean(dy * y)), with a factor and means for each channel.
void normalize_gradient(const Channels& channels, const float* dy, const float* y, const float* factor, float* dx);

}  // namespace backflow::kernels
