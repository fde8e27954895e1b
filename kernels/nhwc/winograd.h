// Winograd's F(4x4, 3x3), which makes a tile of 16 outputs from 36 inputs with 36 multiplications, and not 144.
//
// Every input of a tile then takes part in every output, and cancels where it does not belong. A NaN or an infinity
// does not cancel, and a huge value leaves its rounding error behind. So a tile is left out, for the direct kernels,
// unless all its inputs are finite and none is more than kWinogradSpread times the largest of each of its windows.
// For the filter's gradient, the same must hold between the pixels of dy.
#pragma once

#include <cstdint>

#include "kernels/nhwc/conv.h"

namespace backflow::kernels {

inline constexpr float kWinogradSpread = 32;

/// Whether it applies, and is quicker than the direct kernels.
bool winograd_pays(const Conv& conv);

/// These two set the flag in `left_out` of each pixel of y that they leave out. They return false, and their results
/// are void, if those are not all finite. `filter` is in the order kForward: it is transformed block by block, in the
/// cache, which costs less than fetching a transformed filter of four times the size.
bool winograd_conv(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y,
                   uint8_t* left_out);
bool winograd_weight_gradient(const Conv& conv, const float* x, const float* dy, const FilterSums& sums,
                              uint8_t* left_out);

}  // namespace backflow::kernels
