// Bringing each channel, or each row, of a tensor to mean 0 and variance 1. Where float32 would overflow, underflow or
// lose a small variance beside a large mean, the moments are found in float64.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// A tensor seen as [outer, count, inner]. A channel is all that has one index along the middle axis, and is not empty.
struct Channels {
  int64_t outer = 1, count = 0, inner = 1;
};

/// y = (x - mean) * factor, where factor = 1 / sqrt(variance + epsilon). `mean`, `variance` and `factor`, which may be
/// null, get one number for each channel.
void normalize(const Channels& channels, double epsilon, const float* x, float* y, float* mean, float* variance,
               float* factor);

/// dx = factor * (dy - mean(dy) - y * mean(dy * y)), with a factor and means for each channel.
void normalize_gradient(const Channels& channels, const float* dy, const float* y, const float* factor, float* dx);

/// A matrix whose rows are not empty. Unless it is `centred`, the mean of a row is taken to be 0.
struct NormalizedRows {
  int64_t count = 0, width = 0;
  bool centred = true;
};

/// y = (x - mean) * factor * scale + bias, where factor = 1 / sqrt(variance + epsilon). `mean` and `factor` get one
/// number for each row. `scale` and `bias` have one for each column, and `bias` may be null.
void layer_norm(const NormalizedRows& rows, double epsilon, const float* x, const float* scale, const float* bias,
                float* y, float* mean, float* factor);

struct LayerNormSources {
  const float *dy, *x, *scale, *mean, *factor;
};
/// `dbias` may be null.
void layer_norm_gradient(const NormalizedRows& rows, const LayerNormSources& from, float* dx, float* dscale,
                         float* dbias);

}  // namespace backflow::kernels
