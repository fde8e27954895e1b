// Transposition in registers.
#if defined(BACKFLOW_KERNELS_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_TRANSPOSE_INL_H
#undef BACKFLOW_KERNELS_TRANSPOSE_INL_H
#else
#define BACKFLOW_KERNELS_TRANSPOSE_INL_H
#endif

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// The lanes of a 128-bit block.
template <class T>
constexpr int64_t kSide = 16 / sizeof(T);

/// A block from each of the rows 0, kSide, 2 * kSide and so on. Loads that insert a block cost no shuffle.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_blocks(D d, const T* x, int64_t ldx) {
  if constexpr (hn::MaxLanes(D()) == kSide<T>) {
    return hn::LoadU(d, x);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, x + hn::MaxLanes(half) * ldx, ldx), load_blocks(half, x, ldx));
  }
}

/// A vector of rows by kSide columns.
template <class D, class T>
HWY_INLINE void transpose_strip(D d, const T* x, int64_t ldx, T* y, int64_t ldy) {
  const auto r0 = load_blocks(d, x, ldx), r1 = load_blocks(d, x + ldx, ldx);
  const auto low01 = hn::InterleaveLower(d, r0, r1), high01 = hn::InterleaveUpper(d, r0, r1);
  if constexpr (kSide<T> == 2) {
    hn::StoreU(low01, d, y);
    hn::StoreU(high01, d, y + ldy);
  } else {
    const auto r2 = load_blocks(d, x + 2 * ldx, ldx), r3 = load_blocks(d, x + 3 * ldx, ldx);
    const auto low23 = hn::InterleaveLower(d, r2, r3), high23 = hn::InterleaveUpper(d, r2, r3);
    hn::StoreU(lower_pairs(d, low01, low23), d, y);
    hn::StoreU(upper_pairs(d, low01, low23), d, y + ldy);
    hn::StoreU(lower_pairs(d, high01, high23), d, y + 2 * ldy);
    hn::StoreU(upper_pairs(d, high01, high23), d, y + 3 * ldy);
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
