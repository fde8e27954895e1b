// The register tile, over a left operand and a result that are reached through tables of offsets.
#if defined(BACKFLOW_KERNELS_CONV_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_CONV_TILE_INL_H
#undef BACKFLOW_KERNELS_CONV_TILE_INL_H
#else
#define BACKFLOW_KERNELS_CONV_TILE_INL_H
#endif

#include <algorithm>

#include "kernels/tile-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// A matrix times one panel. Element (i, p) of the matrix is a[row_offsets[i] + depth_offsets[p]].
struct PanelProduct {
  const float* a;
  const int64_t* row_offsets;
  int64_t rows;
  const int64_t* depth_offsets;
  int64_t depth;
  const float* panel;  ///< Its rows lie kPanelWidth apart.
  int64_t columns;
  /// Rows of C are read and written in whole vectors. They may overlap.
  float* c;
  const int64_t* c_offsets = nullptr;  ///< Where the rows start, if not kPanelWidth apart.
  const float* bias = nullptr;         ///< What the product is added to, if not to C.
  bool relu = false;
};

template <int kRows, int kVectors>
HWY_INLINE void indexed_tile(const PanelProduct& p, int64_t top) {
  const float* rows[kRows];
  BACKFLOW_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = p.a + p.row_offsets[top + i];
  Vector sums[kRows][kVectors];
  for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = zero(); });
  multiply_tile(rows, p.depth_offsets, {p.panel, kPanelWidth, 0}, p.depth, sums);

  float* const c = p.c;
  if (const int64_t* offsets = p.c_offsets) {
    // The spare lanes reach a neighbour's elements, and may hold zero times infinity.
    const auto used = hn::FirstN(kFloats, p.columns - (kVectors - 1) * kLanes);
    float* row = nullptr;
    for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR {
      if (j == 0) row = c + offsets[top + i];
      store(load(row + j * kLanes) + (j == kVectors - 1 ? hn::IfThenElseZero(used, sum) : sum), row + j * kLanes);
    });
    return;
  }
  float* const corner = c + top * kPanelWidth;
  if (p.bias != nullptr) {
    for_cells(sums, [&](Vector& sum, int, int j) HWY_ATTR { sum += load(p.bias + j * kLanes); });
  } else {
    for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR { sum += load(corner + i * kPanelWidth + j * kLanes); });
  }
  if (p.relu) for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = relu(sum); });
  for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR { store(sum, corner + i * kPanelWidth + j * kLanes); });
}

template <int kVectors>
BACKFLOW_KERNEL void indexed_column(const PanelProduct& p) {
  int64_t top = 0;
  if constexpr (kVectors == 1 && !kIsEmulated) {
    constexpr int kTall = 8;  // Enough sums to hide latency.
    for (; top + kTall <= p.rows; top += kTall) indexed_tile<kTall, 1>(p, top);
  }
  for (int64_t height = 0; top < p.rows; top += height) {
    height = next_height(p.rows - top, kTileRows);
    with_constant<kTileRows>(height, [&](auto rows) HWY_ATTR { indexed_tile<rows, kVectors>(p, top); });
  }
}

/// The depth of a panel that stays in the first-level cache, beside the part of an image that it meets.
constexpr int64_t kPanelDepth = 6656 / kPanelWidth;

inline void multiply_panel(const PanelProduct& whole) {
  stop_if_cancelled();
  const int64_t block = even_block(whole.depth, kPanelDepth);
  PanelProduct p = whole;
  int64_t left = whole.depth;
  do {  // Once even with no depth, for the bias.
    p.depth = std::min(block, left);
    p.relu = whole.relu && left <= block;
    with_constant<kTileVectors>(divide_up(p.columns, kLanes),
                                [&](auto vectors) HWY_ATTR { indexed_column<vectors>(p); });
    p.depth_offsets += p.depth;
    p.panel += p.depth * kPanelWidth;
    p.bias = nullptr;
    left -= block;
  } while (left > 0);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
