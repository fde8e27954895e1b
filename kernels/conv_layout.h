// A convolution as a matrix product whose left operand is never built: its element (pixel, tap) lies in a padded
// image at pixel_offsets[pixel] + tap_offsets[tap]. Strides, pads and dilation all vanish into the two tables.
#pragma once

#include <cstdint>

#include "kernels/conv.h"

namespace backflow::kernels {

/// The floats between neighbouring channels, and between neighbouring pixels, of a padded image.
struct ImageOrder {
  int64_t channel_stride, pixel_stride;
};

/// Sizes are those of one group. The tables last until this thread makes its next layout.
class ConvLayout {
 public:
  explicit ConvLayout(const Conv& conv);

  /// Fills the tables for a padded image in this order.
  void index(ImageOrder order);

  [[nodiscard]] bool is_padded() const { return padded_plane != plane; }
  /// Where the first pixel of a row of the input lies in a padded plane.
  [[nodiscard]] int64_t row_start(int64_t row) const {
    return (row + height.pad_begin) * padded_width + width.pad_begin;
  }

  WindowAxis height, width;
  int64_t batch, groups, inputs, outputs;
  int64_t plane, pixels;  ///< In one channel of x, and of y.
  int64_t window, taps;   ///< Weights of an output channel: for one input channel, and for all.
  int64_t padded_width, padded_plane;
  const int64_t* pixel_offsets = nullptr;
  const int64_t* tap_offsets = nullptr;
};

}  // namespace backflow::kernels
