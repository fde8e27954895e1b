// Which elements the operands of Slice select.
#pragma once

#include "ops/reference.h"

namespace backflow {

/// Starts, ends, and perhaps axes and steps. Null stands for one that was left out.
using SliceBounds = std::array<const Tensor*, 4>;

Strided slice_of(const Shape& whole, const SliceBounds& bounds);

}  // namespace backflow
