// Convolution by its definition. Where there is a list of `chosen` pixels of y, a flag for each, only those take part.
#pragma once

#include <cstdint>

#include "kernels/nhwc/conv.h"

namespace backflow::kernels {

/// The columns of a panel, on this processor.
int64_t conv_panel_width();
void add_floats(int64_t count, const float* terms, float* totals);

void direct_conv(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y,
                 const uint8_t* chosen);
/// `filter` is in the order kByTap, or if it is depthwise kForward.
void direct_input_gradient(const Conv& conv, const float* dy, const float* filter, const ConvEpilogue& epilogue,
                           float* dx);
void direct_weight_gradient(const Conv& conv, const float* x, const float* dy, const FilterSums& sums,
                            const uint8_t* chosen);

}  // namespace backflow::kernels
