// Resampling a tensor along its axes. The arguments are those of ONNX's Resize.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable resize_primitives();
extern const Primitive kResize, kResizeGradient;

inline constexpr std::string_view kResizeArguments =
    "mode coordinate_transformation_mode nearest_mode cubic_coeff_a exclude_outside antialias axes "
    "keep_aspect_ratio_policy extrapolation_value";

struct ResizeSettings {
  static ResizeSettings of(Args args);

  std::string_view mode, mapping, rounding, policy;
  double cubic, beyond;
  bool exclude_outside, antialias;
  std::span<const int64_t> axes;  ///< Empty for all.
};

}  // namespace backflow
