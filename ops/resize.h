// Resampling a tensor along its axes. The arguments are those of ONNX's Resize.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable resize_primitives();
extern const Primitive kResize, kResizeGradient;

inline constexpr std::string_view kResizeArguments =
    "mode coordinate_transformation_mode nearest_mode cubic_coeff_a exclude_outside antialias axes "
    "keep_aspect_ratio_policy extrapolation_value";

}  // namespace backflow
