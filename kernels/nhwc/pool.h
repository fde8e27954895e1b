// Pooling of images with their channels last. It gives what kernels/pool.h does. No tensor is empty.
#pragma once

#include <cstdint>

#include "kernels/window.h"

namespace backflow::kernels {

struct NhwcPool {
  int64_t batch = 0, channels = 0;
  WindowAxis height, width;
};

/// A place in a window must fit a byte.
inline constexpr int64_t kLargestNhwcWindow = 256;

/// The bytes that each pixel of y has in `winners`. They are moved in whole vectors.
constexpr int64_t winners_per_pixel(int64_t channels) { return (channels + 15) / 16 * 16; }

/// `winners`, which may be null, gets the place of each maximum in its window. The gradient then has no need of x.
void nhwc_max_pool(const NhwcPool& pool, const float* x, float* y, uint8_t* winners);
void nhwc_max_pool_gradient(const NhwcPool& pool, const float* dy, const uint8_t* winners, float* dx);

void nhwc_average_pool(const NhwcPool& pool, bool count_padding, const float* x, float* y);
void nhwc_average_pool_gradient(const NhwcPool& pool, bool count_padding, const float* dy, float* dx);

}  // namespace backflow::kernels
