#include "kernels/conv_layout.h"

#include <algorithm>

#include "kernels/work.h"

namespace backflow::kernels {
namespace {

/// Covers the input and every tap.
int64_t padded_extent(const WindowAxis& axis) {
  return std::max(axis.pad_begin + axis.input, (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1);
}

}  // namespace

ConvLayout::ConvLayout(const Conv& conv)
    : height(conv.height),
      width(conv.width),
      batch(conv.batch),
      groups(conv.groups),
      inputs(conv.in_channels / groups),
      outputs(conv.out_channels / groups),
      plane(height.input * width.input),
      pixels(height.output * width.output),
      window(height.kernel * width.kernel),
      taps(inputs * window),
      padded_width(padded_extent(width)),
      padded_plane(padded_extent(height) * padded_width) {}

void ConvLayout::index(ImageOrder order) {
  thread_local Scratch<int64_t> scratch;
  int64_t* next = scratch.reserve(pixels + taps);
  pixel_offsets = next;
  for (int64_t i = 0; i < height.output; ++i) {
    for (int64_t j = 0; j < width.output; ++j)
      *next++ = (i * height.stride * padded_width + j * width.stride) * order.pixel_stride;
  }
  tap_offsets = next;
  for (int64_t channel = 0; channel < inputs; ++channel) {
    for (int64_t i = 0; i < height.kernel; ++i) {
      for (int64_t j = 0; j < width.kernel; ++j) {
        *next++ = channel * order.channel_stride +
                  (i * height.dilation * padded_width + j * width.dilation) * order.pixel_stride;
      }
    }
  }
}

}  // namespace backflow::kernels
