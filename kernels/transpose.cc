#include "kernels/transpose.h"

#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/transpose.cc"
#include <hwy/foreach_target.h>

#include "kernels/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// For at least a vector of rows and kSide columns. The last blocks overlap their neighbours.
template <class D, class T>
HWY_INLINE void transpose_blocks(D d, int64_t rows, int64_t columns, const T* x, int64_t ldx, T* y, int64_t ldy) {
  constexpr int64_t kHeight = hn::MaxLanes(D());
  // Whole cache lines of y are written together, in case its rows evict one another.
  for (int64_t top = 0; top < rows; top += kLineOf<T>) {
    const int64_t bottom = std::min(rows, top + kLineOf<T>);
    for (int64_t left = 0; left < columns; left += kSide<T>) {
      const int64_t j = std::min(left, columns - kSide<T>);
      for (int64_t row = top; row < bottom; row += kHeight) {
        const int64_t i = std::min(row, rows - kHeight);
        transpose_strip(d, x + i * ldx + j, ldx, y + j * ldy + i, ldy);
      }
    }
  }
}

template <class T>
void transpose_one(int64_t rows, int64_t columns, const T* x, int64_t ldx, T* y, int64_t ldy) {
  if (rows >= 2 * kSide<T> && columns >= kSide<T>)
    return transpose_blocks(hn::CappedTag<T, 2 * kSide<T>>(), rows, columns, x, ldx, y, ldy);
  if (rows >= kSide<T> && columns >= kSide<T>) return transpose_blocks(hn::Full128<T>(), rows, columns, x, ldx, y, ldy);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) y[j * ldy + i] = x[i * ldx + j];
  }
}

BACKFLOW_FOR_BOTH_FLOATS(transpose_one);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(transpose_one);

template <class T>
void transpose_strided(int64_t rows, int64_t columns, const T* x, int64_t ldx, T* y, int64_t ldy) {
  BACKFLOW_DISPATCH(T, transpose_one)(rows, columns, x, ldx, y, ldy);
}

template <class T>
void transpose(int64_t batch, int64_t rows, int64_t columns, const T* x, T* y) {
  constexpr int64_t kBand = 64;  // Rows of y that are written together.
  const int64_t bands = divide_up(columns, kBand), size = rows * columns;
  for_ranges(batch * bands, batch * size, 1, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      const int64_t start = index / bands * size, j = index % bands * kBand;
      transpose_strided(rows, std::min(kBand, columns - j), x + start + j, columns, y + start + j * rows, rows);
    }
  });
}

BACKFLOW_INSTANTIATE(transpose_strided);
BACKFLOW_INSTANTIATE(transpose);

}  // namespace backflow::kernels
#endif
