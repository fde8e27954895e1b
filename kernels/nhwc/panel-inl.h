// What the direct kernels and Winograd's share: the heights of register tiles, and the epilogue.
#if defined(BACKFLOW_KERNELS_NHWC_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_NHWC_PANEL_INL_H
#undef BACKFLOW_KERNELS_NHWC_PANEL_INL_H
#else
#define BACKFLOW_KERNELS_NHWC_PANEL_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "kernels/nhwc/conv.h"
#include "kernels/tile-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// A lower tile has too few sums to hide latency, so it would take as long.
constexpr int kLowTile = std::min(4, kTileRows);

/// Calls `f(top, height as a constant)` on tiles that cover the rows. The last may overhang by less than kLowTile.
template <int kTall = kTileRows, class F>
HWY_INLINE void for_register_tiles(int64_t rows, const F& f) {
  int64_t top = 0;
  const auto suits_tall = [](int64_t left) { return left > kLowTile && (left <= kTall || left > 2 * kLowTile); };
  for (; suits_tall(rows - top); top += kTall) f(top, std::integral_constant<int, kTall>());
  for (; top < rows; top += kLowTile) f(top, std::integral_constant<int, kLowTile>());
}

/// Asks for the lines of so many floats, ahead of their use.
HWY_INLINE void prefetch_floats(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineFloats) hwy::Prefetch(from + i);
}

/// Applies an epilogue to a tile. `cells(f)` calls `f(sum, channel, offset in the result, floats left in the row)`.
template <class Cells>
HWY_INLINE void apply_epilogue(const ConvEpilogue& epilogue, const Cells& cells) {
  if (const float* bias = epilogue.bias)
    cells([=](Vector& sum, int64_t channel, int64_t, int64_t left)
              HWY_ATTR { sum += load_up_to(bias + channel, left); });
  if (const float* addend = epilogue.addend)
    cells([=](Vector& sum, int64_t, int64_t at, int64_t left) HWY_ATTR { sum += load_up_to(addend + at, left); });
  if (epilogue.relu) cells([](Vector& sum, int64_t, int64_t, int64_t) HWY_ATTR { sum = relu(sum); });
  if (const float* gate = epilogue.gate) {
    cells([=](Vector& sum, int64_t, int64_t at, int64_t left)
              HWY_ATTR { sum = hn::IfThenElseZero(hn::Gt(load_up_to(gate + at, left), zero()), sum); });
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
