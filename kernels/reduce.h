// Reductions of float or double along the middle axis of x[outer, n, inner], to y[outer, inner].
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// `scale` times the sums. The rounding error grows as log n.
template <class T>
void sum_middle(int64_t outer, int64_t n, int64_t inner, double scale, const T* x, T* y);

/// The same, bit for bit, of a * b, which is never stored.
template <class T>
void sum_products_middle(int64_t outer, int64_t n, int64_t inner, double scale, const T* a, const T* b, T* y);

/// Euclidean norms. No square overflows or vanishes.
template <class T>
void norm_middle(int64_t outer, int64_t n, int64_t inner, const T* x, T* y);

/// Which element of a line is wanted. NaN beats every number.
struct Extreme {
  bool smallest = false;
  bool last = false;  ///< Of those that tie.
};

/// The first of the largest or smallest elements, so that a zero keeps its sign. n is not 0.
template <class T>
void extreme_middle(int64_t outer, int64_t n, int64_t inner, bool smallest, const T* x, T* y);

/// Their places. n is not 0, and fits 32 bits with a sign.
template <class T>
void place_of_extreme(int64_t outer, int64_t n, int64_t inner, Extreme wanted, const T* x, int64_t* places);

}  // namespace backflow::kernels
