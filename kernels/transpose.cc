#include "kernels/transpose.h"

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/transpose.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// Four floats from each of the rows 0, 4, 8 and so on. Loads that insert a block cost no shuffle.
template <class D>
HWY_INLINE hn::Vec<D> load_blocks(D d, const float* x, int64_t ldx) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, x);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, x + hn::MaxLanes(half) * ldx, ldx), load_blocks(half, x, ldx));
  }
}

/// For at least a vector of rows and four columns. The last blocks overlap their neighbours.
template <class D>
HWY_INLINE void transpose_blocks(D d, int64_t rows, int64_t columns, const float* x, int64_t ldx, float* y,
                                 int64_t ldy) {
  constexpr int64_t kHeight = hn::MaxLanes(D());
  // Whole cache lines of y are written together, in case its rows evict one another.
  for (int64_t top = 0; top < rows; top += kLineFloats) {
    const int64_t bottom = std::min(rows, top + kLineFloats);
    for (int64_t left = 0; left < columns; left += 4) {
      const int64_t j = std::min(left, columns - 4);
      for (int64_t row = top; row < bottom; row += kHeight) {
        const int64_t i = std::min(row, rows - kHeight);
        const float* from = x + i * ldx + j;
        const auto r0 = load_blocks(d, from, ldx), r1 = load_blocks(d, from + ldx, ldx);
        const auto r2 = load_blocks(d, from + 2 * ldx, ldx), r3 = load_blocks(d, from + 3 * ldx, ldx);
        const auto low01 = hn::InterleaveLower(d, r0, r1), low23 = hn::InterleaveLower(d, r2, r3);
        const auto high01 = hn::InterleaveUpper(d, r0, r1), high23 = hn::InterleaveUpper(d, r2, r3);
        float* to = y + j * ldy + i;
        hn::StoreU(lower_pairs(d, low01, low23), d, to);
        hn::StoreU(upper_pairs(d, low01, low23), d, to + ldy);
        hn::StoreU(lower_pairs(d, high01, high23), d, to + 2 * ldy);
        hn::StoreU(upper_pairs(d, high01, high23), d, to + 3 * ldy);
      }
    }
  }
}

void transpose_one(int64_t rows, int64_t columns, const float* x, int64_t ldx, float* y, int64_t ldy) {
  if (rows >= 8 && columns >= 4) return transpose_blocks(hn::CappedTag<float, 8>(), rows, columns, x, ldx, y, ldy);
  if (rows >= 4 && columns >= 4) return transpose_blocks(hn::FixedTag<float, 4>(), rows, columns, x, ldx, y, ldy);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) y[j * ldy + i] = x[i * ldx + j];
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(transpose_one);

void transpose_strided(int64_t rows, int64_t columns, const float* x, int64_t ldx, float* y, int64_t ldy) {
  HWY_DYNAMIC_DISPATCH(transpose_one)(rows, columns, x, ldx, y, ldy);
}

void transpose(int64_t batch, int64_t rows, int64_t columns, const float* x, float* y) {
  constexpr int64_t kBand = 64;  // Rows of y that are written together.
  const int64_t bands = divide_up(columns, kBand), size = rows * columns;
  for_ranges(batch * bands, batch * size, 1, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      const int64_t start = index / bands * size, j = index % bands * kBand;
      transpose_strided(rows, std::min(kBand, columns - j), x + start + j, columns, y + start + j * rows, rows);
    }
  });
}

}  // namespace backflow::kernels
#endif
