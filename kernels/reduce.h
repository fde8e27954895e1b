// Sums along an axis.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// y[outer, inner] = scale * the sum of x[outer, n, inner] over n. The rounding error grows as log n.
void sum_middle(int64_t outer, int64_t n, int64_t inner, float scale, const float* x, float* y);

/// The same for Euclidean norms. Squares are summed in float64, where none overflows or vanishes.
void norm_middle(int64_t outer, int64_t n, int64_t inner, float scale, const float* x, float* y);

using MiddleReduction = decltype(&sum_middle);

}  // namespace backflow::kernels
