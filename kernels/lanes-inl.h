// Arrays side by side, one in each lane, so that a loop over single elements works on whole vectors.
#if defined(BACKFLOW_KERNELS_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_LANES_INL_H
#undef BACKFLOW_KERNELS_LANES_INL_H
#else
#define BACKFLOW_KERNELS_LANES_INL_H
#endif

#include <algorithm>

#include "kernels/simd-inl.h"
#include "kernels/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// From `arrays` arrays of `size` elements that lie `stride` apart, to `size` vectors. Spare lanes are zero.
template <class T>
void to_lanes(int64_t arrays, int64_t size, const T* x, int64_t stride, T* vectors) {
  if (arrays < kLanesOf<T>) fill_floats(size * kLanesOf<T>, 0, vectors);
  transpose_strided(arrays, size, x, stride, vectors, kLanesOf<T>);
}

template <class T>
void from_lanes(int64_t arrays, int64_t size, const T* vectors, T* y, int64_t stride) {
  transpose_strided(size, arrays, vectors, kLanesOf<T>, y, stride);
}

/// Adds `count` vectors that lie `stride` apart to the one at `total`.
template <class T>
void add_rows(const T* x, int64_t count, int64_t stride, T* total) {
  VectorOf<T> even = zero<T>(), odd = zero<T>();
  for (int64_t i = 0; i + 1 < count; i += 2) {
    even += load(x + i * stride);
    odd += load(x + (i + 1) * stride);
  }
  if (count % 2 != 0) even += load(x + (count - 1) * stride);
  store(load(total) + (even + odd), total);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
