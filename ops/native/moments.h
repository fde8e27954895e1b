// What kernels/normalize.h does, but computed in float64, which needs none of its care for range and digits.
#pragma once

#include "graph/primitive.h"
#include "kernels/normalize.h"

namespace backflow::native {

inline bool are_columns(const kernels::Channels& channels) { return channels.inner == 1 && channels.outer > 1; }

// For float64, or for either type of floats where the channels are the columns of a matrix.
Kernel standardize_kernel(DType dtype, const kernels::Channels& channels, double epsilon, bool gives_factor);
Kernel standardize_gradient_kernel(DType dtype, const kernels::Channels& channels);

// For float64.
Kernel layer_norm_kernel(const kernels::NormalizedRows& rows, double epsilon, bool has_bias);
Kernel layer_norm_gradient_kernel(const kernels::NormalizedRows& rows, bool has_bias);

}  // namespace backflow::native
