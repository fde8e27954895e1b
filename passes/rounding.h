#pragma once

#include <cmath>

#include "ops/settings.h"

namespace backflow {

/// Whether an Affine is one operation on numbers of this type, so that every kernel gives the same bits.
inline bool rounds_once(const AffineSettings& affine, DType dtype) {
  const auto is_exact = [&](double value) { return dtype == DType::kFloat64 || static_cast<float>(value) == value; };
  const bool only_scales = affine.shift == 0 && std::signbit(affine.shift);
  return (std::abs(affine.scale) == 1 && is_exact(affine.shift)) || (only_scales && is_exact(affine.scale));
}

}  // namespace backflow
