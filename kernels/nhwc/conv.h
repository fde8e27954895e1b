// Convolution of images with their channels last: x is [batch, height.input, width.input, in_channels], and y is
// [batch, height.output, width.output, out_channels]. No tensor is empty. Outputs are overwritten, and may not overlap
// inputs.
#pragma once

#include <cstdint>

#include "kernels/conv.h"
#include "kernels/nhwc/filters.h"

namespace backflow::kernels {

/// What is done to a result before it is stored, in this order. Each pointer may be null.
struct ConvEpilogue {
  const float* bias = nullptr;    ///< One for each channel.
  const float* addend = nullptr;  ///< Shaped like the result.
  bool relu = false;
  const float* gate = nullptr;  ///< Shaped like the result, which becomes 0 wherever this is not positive.

  [[nodiscard]] bool is_empty() const { return bias == nullptr && addend == nullptr && !relu && gate == nullptr; }
};

/// `filter` is packed in the order kForward.
void nhwc_conv(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y);

/// It serves a batch of any size, but is best for this one.
FilterOrder input_gradient_order(const Conv& conv);
void nhwc_conv_input_gradient(const Conv& conv, const float* dy, const float* filter, FilterOrder order,
                              const ConvEpilogue& epilogue, float* dx);

/// `dw` is not packed. `dbias` may be null.
void nhwc_conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dw, float* dbias);

}  // namespace backflow::kernels
