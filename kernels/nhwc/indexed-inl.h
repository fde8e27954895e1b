// The register tile, over a left operand and a result that are reached through tables of offsets.
#if defined(BACKFLOW_KERNELS_NHWC_INDEXED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_NHWC_INDEXED_INL_H
#undef BACKFLOW_KERNELS_NHWC_INDEXED_INL_H
#else
#define BACKFLOW_KERNELS_NHWC_INDEXED_INL_H
#endif

#include <algorithm>

#include "kernels/nhwc/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// A matrix times one panel. Element (i, p) of the matrix is a[row_offsets[i] + depth_offsets[p]], and element (i, j)
/// of the result is c[c_offsets[i] + first_column + j].
struct PanelProduct {
  const float* a;
  const int64_t* row_offsets;
  int64_t rows;
  const int64_t* depth_offsets;
  int64_t depth;
  const float* panel;  ///< Its rows lie kPanelWidth apart.
  int64_t columns;
  float* c;
  const int64_t* c_offsets;
  int64_t first_column = 0;
  bool accumulates = false;
  bool is_lanewise = false;           ///< Column j has a matrix of its own, at a + j.
  const float* panels_end = nullptr;  ///< If given, what lies between the panel and this is wanted next.
  ConvEpilogue epilogue{};
};

/// As multiply_tile(), with a factor for each lane.
template <int kRows, int kVectors>
HWY_INLINE void multiply_lanes(const float* const (&a)[kRows], const PanelProduct& p, Vector (&sums)[kRows][kVectors]) {
  for (int64_t k = 0; k < p.depth; ++k) {
    const int64_t offset = p.depth_offsets[k];
    const float* const row = p.panel + k * kPanelWidth;
    for_cells(sums, [&](Vector& sum, int i, int j)
                        HWY_ATTR { sum = hn::MulAdd(load(a[i] + offset + j * kLanes), load(row + j * kLanes), sum); });
  }
}

/// A tile that overhangs repeats the last row. One that `kIsPlain` does not, has whole vectors, is not lanewise, and
/// has no addend or gate. That spares a shallow product much of its overhead.
template <int kRows, int kVectors, bool kIsPlain = false>
HWY_INLINE void indexed_tile(const PanelProduct& p, int64_t top) {
  const auto row = [&](int i) HWY_ATTR { return kIsPlain ? top + i : std::min(top + i, p.rows - 1); };
  const float* rows[kRows];
  BACKFLOW_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = p.a + p.row_offsets[row(i)];
  Vector sums[kRows][kVectors];
  for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = zero(); });
  if (!kIsPlain && p.is_lanewise) {
    multiply_lanes(rows, p, sums);
  } else {
    multiply_tile(rows, p.depth_offsets, {p.panel, kPanelWidth, 0}, p.depth, sums);
  }

  const int64_t first = p.first_column, in_last = p.columns - (kVectors - 1) * kLanes;
  int64_t starts[kRows];
  BACKFLOW_UNROLL
  for (int i = 0; i < kRows; ++i) starts[i] = p.c_offsets[row(i)];
  const auto cells = [&](const auto& f) HWY_ATTR {
    for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR {
      f(sum, first + j * kLanes, starts[i] + j * kLanes, !kIsPlain && j == kVectors - 1 ? in_last : kLanes);
    });
  };
  float* const c = p.c + first;
  if (p.accumulates)
    cells([=](Vector& sum, int64_t, int64_t at, int64_t left) HWY_ATTR { sum += load_up_to(c + at, left); });
  const auto like_c = [=](const float* tensor) { return kIsPlain || tensor == nullptr ? nullptr : tensor + first; };
  apply_epilogue({p.epilogue.bias, like_c(p.epilogue.addend), p.epilogue.relu, like_c(p.epilogue.gate)}, cells);
  cells([=](Vector& sum, int64_t, int64_t at, int64_t left) HWY_ATTR { store_up_to(sum, c + at, left); });
}

template <int kVectors>
BACKFLOW_KERNEL void indexed_column(const PanelProduct& p) {
  constexpr int kTall = kVectors == 1 && !kIsEmulated ? 8 : kTileRows;  // Enough sums to hide latency.
  // Each tile fetches its share of the next block of the filter.
  const float* ahead = p.panel + p.depth * kPanelWidth;
  int64_t wanted = p.panels_end == nullptr ? 0 : std::min(p.panels_end - ahead, p.depth * kPanelWidth);
  const int64_t share = round_up(divide_up(wanted * kTall, std::max<int64_t>(p.rows, kTall)), kLineFloats);
  const bool is_plain =
      p.columns == kVectors * kLanes && !p.is_lanewise && p.epilogue.addend == nullptr && p.epilogue.gate == nullptr;
  for_register_tiles<kTall>(p.rows, [&](int64_t top, auto height) HWY_ATTR {
    const int64_t fetched = std::min(share, wanted);
    prefetch_floats(ahead, fetched);
    ahead += fetched;
    wanted -= fetched;
    if constexpr (height == kTall) {
      if (is_plain && top + kTall <= p.rows) return indexed_tile<kTall, kVectors, true>(p, top);
    }
    indexed_tile<height, kVectors>(p, top);
  });
}

/// The depth of a panel that stays in the first-level cache, beside the part of an image that it meets.
constexpr int64_t kPanelDepth = 4608 / std::min<int64_t>(kPanelWidth, 32);

inline void multiply_panel(const PanelProduct& whole) {
  stop_if_cancelled();
  const int64_t block = even_block(whole.depth, kPanelDepth);
  PanelProduct p = whole;
  for (int64_t left = whole.depth; left > 0; left -= block) {
    p.depth = std::min(block, left);
    p.epilogue = left <= block ? whole.epilogue : ConvEpilogue{};
    with_constant<kTileVectors>(divide_up(p.columns, kLanes),
                                [&](auto vectors) HWY_ATTR { indexed_column<vectors>(p); });
    p.depth_offsets += p.depth;
    p.panel += p.depth * kPanelWidth;
    p.accumulates = true;
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
