// Native kernels that work along each line of one axis of input 0, which is not empty.
#pragma once

#include "ops/reference.h"
#include "ops/transforms.h"

namespace backflow::native {

/// CumSum or, with factors in input 1, Recurrence, of numbers. What is carried along a line of float32 is float64.
Kernel scan_kernel(DType dtype, const Around& dims, ScanSettings settings, bool has_factors);

/// TopPlaces, for a positive k.
Kernel top_kernel(DType dtype, const Around& dims, int64_t k, bool smallest);

}  // namespace backflow::native
