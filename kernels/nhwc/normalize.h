// Batch normalisation of a matrix with a column for each channel, which is not empty. The normalised values are never
// stored: each kernel works them out from x and its moments, to the same bits.
#pragma once

#include <cstdint>

namespace backflow::kernels {

struct ChannelColumns {
  int64_t rows = 0, channels = 0;
};

/// `moments` gets kMomentRows numbers for each channel, for the kernels below. Where float32 would overflow or
/// underflow, they are found in float64.
inline constexpr int64_t kMomentRows = 3;
void channel_moments(const ChannelColumns& size, double epsilon, const float* x, float* moments, float* mean,
                     float* variance, float* factor);

/// normalised(x) * scale + bias, where either of the last two may be null.
struct Normalization {
  const float *x, *moments, *scale = nullptr, *bias = nullptr;
};

/// `addend` may be null, or y itself.
void apply_normalization(const ChannelColumns& size, const Normalization& of, const float* addend, bool relu, float* y);

// The gradient takes two passes. In both, a bias says that a relu followed, and that dy is the gradient of its result.
void normalization_sums(const ChannelColumns& size, const Normalization& of, const float* dy, float* dbias,
                        float* dscale);
/// `dx` may be dy itself.
void normalization_gradient(const ChannelColumns& size, const Normalization& of, const float* dy, const float* dbias,
                            const float* dscale, float* dx);

}  // namespace backflow::kernels
