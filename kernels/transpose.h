// Matrix transposition.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// y[batch, columns, rows] from x[batch, rows, columns]. They may not overlap.
void transpose(int64_t batch, int64_t rows, int64_t columns, const float* x, float* y);

/// One matrix whose rows lie `ldx` apart, to one whose rows lie `ldy` apart, on the calling thread.
void transpose_strided(int64_t rows, int64_t columns, const float* x, int64_t ldx, float* y, int64_t ldy);

}  // namespace backflow::kernels
