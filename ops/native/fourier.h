#pragma once

#include "ops/reference.h"

namespace backflow::native {

/// Fourier, on floats that are not empty. `dims.inner` counts both parts of each number. It computes in float64.
Kernel fourier_kernel(DType dtype, const Around& dims, bool inverse);

}  // namespace backflow::native
