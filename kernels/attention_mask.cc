// Lays a mask out for the kernels of attention, once for all the heads and layers that read it.
#include <algorithm>
#include <limits>

#include "kernels/attention.h"
#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/transpose.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention_mask.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// Spare lanes repeat the last row, so they change no gap and no mark.
template <class T>
HWY_NOINLINE void lay_by_keys(const AttentionMask& mask, int64_t rows, const T* source, T* target) {
  const int64_t width = mask.width();
  transpose_strided(rows, mask.columns, source, mask.columns, target, width);
  for (T* line = target; rows < width && line < target + mask.columns * width; line += width)
    fill_floats(width - rows, line[rows - 1], line + rows);
  for (int64_t key = mask.columns; key < mask.keys; ++key) copy_floats(width, target, target + key * width);
}

template <class T>
void pack_mask_block(const AttentionMask& mask, int64_t rows, const T* terms, const T* shown, T* block) {
  using V = VectorOf<T>;
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  const Tag<T> tag;
  const int64_t width = mask.width();
  lay_by_keys(mask, rows, terms, block + mask.terms_at());
  if (mask.hides) lay_by_keys(mask, rows, shown, block + mask.shown_at());
  terms = block + mask.terms_at();
  shown = block + mask.shown_at();

  HWY_ALIGN T largest[kQueryBlock];
  fill_floats(width, -kInfinity, largest);
  for (int64_t key = 0; key < mask.keys; ++key) {
    for (int64_t i = 0; i < width; i += kLanesOf<T>)
      store(maximum(load(largest + i), load(terms + key * width + i)), largest + i);
  }
  // A query without a finite largest term gives NaN to every key, unless it sees none and the guard clears its weights.
  const V gap_of_blind = splat<T>(mask.guarded ? kInfinity : 0);
  std::fill_n(block, mask.terms_at(), T{0});
  for (int64_t key = 0; key < mask.keys; ++key, terms += width) {
    V gap = splat<T>(kInfinity);
    bool is_plain = true;
    for (int64_t i = 0; i < width; i += kLanesOf<T>) {
      const V top = load(largest + i), term = load(terms + i);
      const V otherwise = hn::IfThenElseZero(hn::Eq(top, splat<T>(-kInfinity)), gap_of_blind);
      gap = hn::Min(gap, hn::IfThenElse(hn::IsFinite(top), top - term, otherwise));
      is_plain &= hn::AllTrue(tag, hn::Eq(term, zero<T>()));
      if (mask.hides) is_plain &= hn::AllFalse(tag, hn::Eq(load(shown + key * width + i), zero<T>()));
    }
    block[key] = hn::GetLane(hn::MinOfLanes(tag, gap));
    block[mask.marks_at() + key] = is_plain ? 0 : 1;
  }
}

BACKFLOW_FOR_BOTH_FLOATS(pack_mask_block);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(pack_mask_block);

template <class T>
void pack_attention_mask(const AttentionMask& mask, const T* terms, const T* shown, T* packed) {
  for_ranges(mask.planes * mask.blocks(), 4 * mask.planes * mask.plane_size(), 1, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      const int64_t top = index % mask.blocks() * kQueryBlock;
      const int64_t start = (index / mask.blocks() * mask.rows + top) * mask.columns;
      BACKFLOW_DISPATCH(T, pack_mask_block)(mask, std::min(kQueryBlock, mask.rows - top), terms + start,
                                            mask.hides ? shown + start : nullptr, packed + index * mask.block_size());
    }
  });
}

BACKFLOW_INSTANTIATE(pack_attention_mask);

}  // namespace backflow::kernels
#endif
