// The register tile at the heart of matrix products and convolutions.
#if defined(BACKFLOW_KERNELS_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_TILE_INL_H
#undef BACKFLOW_KERNELS_TILE_INL_H
#else
#define BACKFLOW_KERNELS_TILE_INL_H
#endif

#include <type_traits>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// A full tile leaves just enough registers for a row of B and an element of A, or on NEON a column of A.
constexpr int kTileRows = kIsEmulated ? 2 : kMultipliesByLane ? 5 : 6;
constexpr int kTileVectors = kHas32Registers ? 4 : 2;
template <class T>
constexpr int64_t kPanelWidthOf = kTileVectors * kLanesOf<T>;
constexpr int64_t kPanelWidth = kPanelWidthOf<float>;

/// B as panels of kPanelWidthOf columns. Its rows can be read in whole vectors.
template <class T>
struct Panels {
  const T* data;
  int64_t row_stride, panel_stride;
};

/// Offsets that grow evenly, to use in place of a table of them.
struct Strided {
  int64_t stride;
  HWY_INLINE int64_t operator[](int64_t i) const { return i * stride; }
};

/// sums[i][j] += a[i][offsets[p]] * (vector j of row p of B), for each p below `depth`.
template <int kRows, int kVectors, class T, class Offsets>
HWY_INLINE void multiply_tile(const T* const (&a)[kRows], Offsets offsets, Panels<T> b, int64_t depth,
                              VectorOf<T> (&sums)[kRows][kVectors]) {
#pragma GCC unroll 4  // Counting costs little, until another thread shares the core.
  for (int64_t p = 0; p < depth; ++p, b.data += b.row_stride) {
    VectorOf<T> row[kVectors];
    BACKFLOW_UNROLL
    for (int j = 0; j < kVectors; ++j)
      row[j] = load(b.data + j / kTileVectors * b.panel_stride + j % kTileVectors * kLanesOf<T>);
    const int64_t offset = offsets[p];
    BACKFLOW_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const VectorOf<T> factor = splat<T>(a[i][offset]);
      BACKFLOW_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]);
    }
  }
}

/// Calls `f(cell, i, j)` on each vector of a tile, row by row.
template <int kRows, int kVectors, class V, class F>
HWY_INLINE void for_cells(V (&sums)[kRows][kVectors], const F& f) {
  BACKFLOW_UNROLL
  for (int i = 0; i < kRows; ++i) {
    BACKFLOW_UNROLL
    for (int j = 0; j < kVectors; ++j) f(sums[i][j], i, j);
  }
}

/// Calls `f` with `count`, which lies between 1 and kMost, as a constant.
template <int kMost, class F>
HWY_INLINE void with_constant(int64_t count, const F& f) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, f);
  }
  f(std::integral_constant<int, kMost>());
}

/// The height of the next tile. The last two share their rows, as a low tile has too few sums to hide latency.
HWY_INLINE int64_t next_height(int64_t rows_left, int64_t most) {
  if (rows_left <= most) return rows_left;
  if (rows_left <= 2 * most) return (rows_left + 1) / 2;
  return rows_left <= 3 * most - 2 ? most - 1 : most;
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
