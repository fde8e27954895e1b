// Copies and products of the small matrices that a thread of attention holds. Their rows are whole vectors.
#if defined(BACKFLOW_KERNELS_ATTENTION_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_ATTENTION_BLOCKS_INL_H
#undef BACKFLOW_KERNELS_ATTENTION_BLOCKS_INL_H
#else
#define BACKFLOW_KERNELS_ATTENTION_BLOCKS_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "kernels/attention.h"
#include "kernels/tile-inl.h"
#include "kernels/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

template <class T>
struct HeldRows {
  T* operator[](int64_t row) const { return data + row * stride; }
  HeldRows from(int64_t row) const { return {(*this)[row], stride}; }

  T* data = nullptr;
  int64_t stride = 0;
};

/// The left operand of a product, whose elements are read one by one, so in either layout.
template <class T>
struct Factors {
  static Factors of(HeldRows<T> rows) { return {rows.data, rows.stride, 1}; }
  static Factors transposing(HeldRows<T> rows) { return {rows.data, 1, rows.stride}; }

  const T* data;
  int64_t row, step;
};

/// A tile with fewer rows repeats its last, so two heights serve all.
template <int kRows, int kVectors, class T>
BACKFLOW_KERNEL void multiply_held_tile(int64_t rows, int64_t depth, const Factors<T>& a, const T* b, int64_t ldb, T* c,
                                        int64_t ldc, bool adds) {
  const T* left[kRows];
  BACKFLOW_UNROLL
  for (int i = 0; i < kRows; ++i) left[i] = a.data + std::min<int64_t>(i, rows - 1) * a.row;
  VectorOf<T> sums[kRows][kVectors];
  for_cells(sums, [](VectorOf<T>& sum, int, int) HWY_ATTR { sum = zero<T>(); });
  multiply_tile(left, Strided{a.step}, Panels<T>{b, ldb, 0}, depth, sums);
  for_cells(sums, [&](VectorOf<T>& sum, int i, int j) HWY_ATTR {
    if (i >= rows) return;
    T* const cell = c + i * ldc + j * kLanesOf<T>;
    store(adds ? sum + load(cell) : sum, cell);
  });
}

/// c[rows, columns] = a[rows, depth] b[depth, columns], or with `adds` that much more.
template <class T>
HWY_NOINLINE void multiply_held(int64_t rows, int64_t columns, int64_t depth, Factors<T> a, HeldRows<T> b,
                                HeldRows<T> c, bool adds) {
  constexpr int kLowRows = std::min(4, kTileRows);
  for (int64_t top = 0; top < rows;) {
    const int64_t rest = rows - top;
    const bool is_low = rest <= kLowRows || (rest > kTileRows && rest <= int64_t{2} * kLowRows);
    const int64_t height = std::min<int64_t>(rest, is_low ? kLowRows : kTileRows);
    for (int64_t j = 0; j < columns; j += kPanelWidthOf<T>) {
      with_constant<kTileVectors>(divide_up(columns - j, kLanesOf<T>), [&](auto vectors) HWY_ATTR {
        const auto tile = is_low ? multiply_held_tile<kLowRows, vectors, T> : multiply_held_tile<kTileRows, vectors, T>;
        tile(height, depth, a, b.data + j, b.stride, c[top] + j, c.stride, adds);
      });
    }
    top += height;
    a.data += height * a.row;
  }
}

template <class T>
HWY_NOINLINE void clear_held(int64_t rows, HeldRows<T> held) {
  fill_floats(rows * held.stride, 0, held.data);
}

/// Copies a matrix in, times its scale, and fills the last vector of each row with zeros.
template <class T>
HWY_NOINLINE void take_rows(int64_t rows, int64_t columns, const T* from, Attention::Matrix layout, HeldRows<T> held) {
  if (layout.column != 1) {
    transpose_strided(columns, rows, from, layout.column, held.data, held.stride);
    from = held.data;
    layout.row = held.stride;
  }
  const VectorOf<T> scale = splat<T>(static_cast<T>(layout.scale));
  for (int64_t i = 0; i < rows; ++i, from += layout.row) {
    for (int64_t j = 0; j < columns; j += kLanesOf<T>) store(load_up_to(from + j, columns - j) * scale, held[i] + j);
  }
}

/// Copies a matrix out, times its scale and any factors of its rows. It may spoil what is held.
template <class T>
HWY_NOINLINE void give_rows(int64_t rows, int64_t columns, HeldRows<T> held, const T* factors, T* to,
                            Attention::Matrix layout) {
  const HeldRows<T> target = layout.column == 1 ? HeldRows<T>{to, layout.row} : held;
  for (int64_t i = 0; i < rows; ++i) {
    const VectorOf<T> scale = splat<T>(static_cast<T>(layout.scale) * (factors == nullptr ? 1 : factors[i]));
    for (int64_t j = 0; j < columns; j += kLanesOf<T>)
      store_up_to(load(held[i] + j) * scale, target[i] + j, columns - j);
  }
  if (layout.column != 1) transpose_strided(rows, columns, held.data, held.stride, to, layout.column);
}

/// No row is longer than this. It is not finite if an element is not.
template <class T>
HWY_NOINLINE double length_bound(int64_t rows, int64_t columns, HeldRows<T> held) {
  VectorOf<T> most = zero<T>();
  for (int64_t i = 0; i < rows; ++i) {
    VectorOf<T> squares = zero<T>();
    for (int64_t j = 0; j < columns; j += kLanesOf<T>)
      squares = hn::MulAdd(load(held[i] + j), load(held[i] + j), squares);
    most = maximum(most, squares);
  }
  return std::sqrt(static_cast<double>(sum_lanes(most)));
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
