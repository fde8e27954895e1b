// Matrix transposition.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// y[batch, columns, rows] from x[batch, rows, columns]. They may not overlap.
void transpose(int64_t batch, int64_t rows, int64_t columns, const float* x, float* y);

}  // namespace backflow::kernels
