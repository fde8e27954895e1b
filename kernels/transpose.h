// Transposition of matrices of float or double.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// y[batch, columns, rows] from x[batch, rows, columns]. They may not overlap.
template <class T>
void transpose(int64_t batch, int64_t rows, int64_t columns, const T* x, T* y);

/// One matrix whose rows lie `ldx` apart, to one whose rows lie `ldy` apart, on the calling thread.
template <class T>
void transpose_strided(int64_t rows, int64_t columns, const T* x, int64_t ldx, T* y, int64_t ldy);

}  // namespace backflow::kernels
