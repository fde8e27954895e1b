// The inner forms of a matrix product: tiles of outer products, tiles of dot products, and sums of scaled rows.
#if defined(BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H
#undef BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H
#endif

#include <algorithm>

#include "kernels/gemm_chores-inl.h"
#include "kernels/tile-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// Where the blocks of a product that is cut along k add up.
template <class T>
struct Subtotals {
  T* data = nullptr;
  int64_t stride = 0;
};

/// Where sums go, and what is done to them on the way.
template <class T>
struct Destination {
  T* c;
  const T* addend;
  const T* bias;
  int64_t ldc, ld_addend;
  T alpha;
  bool relu, addend_is_column;
  Subtotals<T> earlier;  ///< If any, they are added first of all.

  [[nodiscard]] HWY_INLINE Destination at(int64_t row, int64_t column) const {
    Destination moved = *this;
    moved.c += row * ldc + column;
    if (addend != nullptr) moved.addend += row * ld_addend + (addend_is_column ? 0 : column);
    if (bias != nullptr) moved.bias += column;
    if (earlier.data != nullptr) moved.earlier.data += row * earlier.stride + column;
    return moved;
  }

  /// For one block of a product that is cut along k. Only the last meets the addend, which may be a weight so large
  /// that it would round each block away.
  [[nodiscard]] HWY_INLINE Destination for_block(bool first, bool last, Subtotals<T> subtotals) const {
    Destination to = last ? *this : Destination{.c = subtotals.data, .ldc = subtotals.stride, .alpha = 1};
    if (!first) to.earlier = subtotals;
    return to;
  }

  [[nodiscard]] HWY_INLINE bool only_stores() const {
    return earlier.data == nullptr && addend == nullptr && bias == nullptr && alpha == 1 && !relu;
  }

  /// Finishes up to a vector of one row.
  HWY_INLINE void write(VectorOf<T> sum, int64_t row, int64_t column, int64_t count) const {
    if (earlier.data != nullptr) sum += load_up_to(earlier.data + row * earlier.stride + column, count);
    VectorOf<T> term = zero<T>();
    if (addend != nullptr)
      term =
          addend_is_column ? splat<T>(addend[row * ld_addend]) : load_up_to(addend + row * ld_addend + column, count);
    sum = hn::MulAdd(sum, splat<T>(alpha), term);
    if (bias != nullptr) sum += load_up_to(bias + column, count);
    store_up_to(relu ? HWY_NAMESPACE::relu(sum) : sum, c + row * ldc + column, count);
  }
};

/// Finishes sums that were left in memory.
template <class T>
HWY_NOINLINE void write_sums(const Destination<T>& destination, int64_t row, int64_t column, const T* sums,
                             int64_t stride, int64_t rows, int64_t columns) {
  const Destination<T> to = destination.at(row, column);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanesOf<T>) to.write(load(sums + i * stride + j), i, j, columns - j);
  }
}

/// A few rows of A, where element (i, p) is data[i * row_stride + p * depth_stride].
template <class T>
struct Strip {
  const T* data;
  int64_t row_stride, depth_stride;
};

/// Starts to fetch the end of each row of a tile, whose beginning shares a line with the tile before it.
template <int kRows, int kVectors, class T>
HWY_INLINE void fetch_tile(const T* data, int64_t stride) {
  for (int i = 0; i < kRows; ++i, data += stride) {
    BACKFLOW_UNROLL
    for (int64_t j = kVectors * kLanesOf<T> - 1; j >= 0; j -= kLineOf<T>) __builtin_prefetch(data + j);
  }
}

/// Without `chores`, all operands are taken to be in the cache.
template <int kRows, int kVectors, class T>
HWY_INLINE void outer_tile(const Strip<T>& a, Panels<T> b, int64_t depth, const Destination<T>& to, int64_t column,
                           int64_t columns, Chores<T>* chores) {
  if (chores != nullptr && chores->fetches_c) {
    fetch_tile<kRows, kVectors>(to.c + column, to.ldc);
    if (to.addend != nullptr && to.addend != to.c && !to.addend_is_column)
      fetch_tile<kRows, kVectors>(to.addend + column, to.ld_addend);
    if (to.earlier.data != nullptr && to.earlier.data != to.c)
      fetch_tile<kRows, kVectors>(to.earlier.data + column, to.earlier.stride);
  }
  // Tiles at the edges do their chores beforehand, which saves much code.
  constexpr bool kInterleaves = kRows > 2 && kVectors == kTileVectors;
  if (!kInterleaves && chores != nullptr)
    chores->take_turns(divide_up(depth, kTurnDepth) * divide_up(kVectors, kTileVectors));
  VectorOf<T> sums[kRows][kVectors];
  for_cells(sums, [](VectorOf<T>& sum, int, int) HWY_ATTR { sum = zero<T>(); });
  const T* top = a.data;
  const auto multiply = [&](int64_t count) HWY_ATTR {
    const T* rows[kRows];
    BACKFLOW_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i] = top + i * a.row_stride;
    multiply_tile(rows, Strided{a.depth_stride}, b, count, sums);
    top += count * a.depth_stride;
    b.data += count * b.row_stride;
  };
  if (kInterleaves && chores != nullptr) {
    for (; depth >= kTurnDepth; depth -= kTurnDepth) {
      chores->take_turn();
      multiply(kTurnDepth);
    }
    if (depth > 0) chores->take_turn();
  }
  multiply(depth);

  if (HWY_UNLIKELY(columns < kVectors * kLanesOf<T>)) {
    if (kHasFastMaskedStore && to.only_stores()) {
      return for_cells(sums, [&, c = to.c + column, ldc = to.ldc](VectorOf<T>& sum, int i, int j) HWY_ATTR {
        if (j < kVectors - 1) return store(sum, c + i * ldc + j * kLanesOf<T>);
        store_first(sum, Tag<T>(), c + i * ldc + j * kLanesOf<T>, columns - j * kLanesOf<T>);
      });
    }
    HWY_ALIGN T spilled[kRows][kVectors * kLanesOf<T>];
    for_cells(sums, [&](VectorOf<T>& sum, int i, int j) HWY_ATTR { store(sum, &spilled[i][j * kLanesOf<T>]); });
    return write_sums(to, 0, column, spilled[0], kVectors * kLanesOf<T>, kRows, columns);
  }
  if (to.earlier.data != nullptr) {
    const T* earlier = to.earlier.data + column;
    for_cells(sums, [&](VectorOf<T>& sum, int i, int j)
                        HWY_ATTR { sum += load(earlier + i * to.earlier.stride + j * kLanesOf<T>); });
  }
  const VectorOf<T> alpha = splat<T>(to.alpha);
  if (to.addend != nullptr && to.addend_is_column) {
    for_cells(sums, [&](VectorOf<T>& sum, int i, int)
                        HWY_ATTR { sum = hn::MulAdd(sum, alpha, splat<T>(to.addend[i * to.ld_addend])); });
  } else if (to.addend != nullptr) {
    const T* addend = to.addend + column;
    for_cells(sums, [&](VectorOf<T>& sum, int i, int j)
                        HWY_ATTR { sum = hn::MulAdd(sum, alpha, load(addend + i * to.ld_addend + j * kLanesOf<T>)); });
  } else if (to.alpha != 1) {
    for_cells(sums, [&](VectorOf<T>& sum, int, int) HWY_ATTR { sum *= alpha; });
  }
  if (to.bias != nullptr) {
    for_cells(sums, [&](VectorOf<T>& sum, int, int j) HWY_ATTR { sum += load(to.bias + column + j * kLanesOf<T>); });
  }
  if (to.relu) for_cells(sums, [](VectorOf<T>& sum, int, int) HWY_ATTR { sum = relu(sum); });
  T* c = to.c + column;
  const int64_t ldc = to.ldc;
  for_cells(sums, [&](VectorOf<T>& sum, int i, int j) HWY_ATTR { store(sum, c + i * ldc + j * kLanesOf<T>); });
}

/// kRows whole rows of a block of C.
template <int kRows, class T>
BACKFLOW_KERNEL void outer_strip(const Strip<T>& a, const Panels<T>& panels, int64_t depth, const Destination<T>& to,
                                 int64_t columns, Chores<T>* chores) {
  Panels<T> b = panels;
  int64_t j = 0;
  if constexpr (!kIsEmulated && kRows * kTileVectors <= 4) {  // Too few sums to hide latency: take two panels.
    for (; j + 2 * kPanelWidthOf<T> <= columns; j += 2 * kPanelWidthOf<T>, b.data += 2 * b.panel_stride) {
      outer_tile<kRows, 2 * kTileVectors>(a, b, depth, to, j, 2 * kPanelWidthOf<T>, chores);
    }
  }
  for (; columns - j > kPanelWidthOf<T> - kLanesOf<T>; j += kPanelWidthOf<T>, b.data += b.panel_stride) {
    outer_tile<kRows, kTileVectors>(a, b, depth, to, j, columns - j, chores);
  }
  if (j >= columns) return;
  with_constant<kTileVectors - 1>((columns - j + kLanesOf<T> - 1) / kLanesOf<T>, [&](auto vectors) HWY_ATTR {
    outer_tile<kRows, vectors>(a, b, depth, to, j, columns - j, chores);
  });
}

constexpr int kDotRows = kIsEmulated ? 1 : kHas32Registers ? 5 : 3;
constexpr int kDotColumns = 4;

/// The sum of the 128-bit blocks of `v`.
template <class D>
HWY_INLINE auto add_blocks(D /*tag*/, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) == 16) {
    return v;
  } else {
    const hn::Half<D> half;
    return add_blocks(half, hn::LowerHalf(half, v) + hn::UpperHalf(half, v));
  }
}

/// out[j] = the sum of the lanes of v[j].
template <class T>
HWY_INLINE void sum_each(const VectorOf<T> (&v)[kDotColumns], T* out) {
  const Tag<T> d;
  const hn::Full128<T> block;
  const VectorOf<T> left = hn::InterleaveLower(d, v[0], v[1]) + hn::InterleaveUpper(d, v[0], v[1]);
  const VectorOf<T> right = hn::InterleaveLower(d, v[2], v[3]) + hn::InterleaveUpper(d, v[2], v[3]);
  if constexpr (hn::MaxLanes(block) == kDotColumns) {
    hn::StoreU(add_blocks(d, lower_pairs(d, left, right) + upper_pairs(d, left, right)), block, out);
  } else {
    hn::StoreU(add_blocks(d, left), block, out);
    hn::StoreU(add_blocks(d, right), block, out + 2);
  }
}

/// The dot products of kRows rows of A with `columns` rows of B, rounded up to a multiple of kDotColumns.
template <int kRows, class T>
BACKFLOW_KERNEL void dot_strip(const T* a, int64_t lda, const T* b, int64_t ldb, int64_t depth, int64_t columns, T* out,
                               int64_t out_stride) {
  for (int64_t column = 0; column < columns; column += kDotColumns) {
    const T* b_rows[kDotColumns];
    BACKFLOW_UNROLL
    for (int j = 0; j < kDotColumns; ++j) b_rows[j] = b + std::min(column + j, columns - 1) * ldb;
    VectorOf<T> sums[kRows][kDotColumns];
    for_cells(sums, [](VectorOf<T>& sum, int, int) HWY_ATTR { sum = zero<T>(); });
    const auto step = [&](const auto& read) HWY_ATTR {
      VectorOf<T> left[kRows];
      BACKFLOW_UNROLL
      for (int i = 0; i < kRows; ++i) left[i] = read(a + i * lda);
      BACKFLOW_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        const VectorOf<T> right = read(b_rows[j]);
        BACKFLOW_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i][j] = hn::MulAdd(left[i], right, sums[i][j]);
      }
    };
    const int64_t whole = depth / kLanesOf<T> * kLanesOf<T>;
    if (whole < depth) step([&](const T* row) HWY_ATTR { return load_first(Tag<T>(), row + whole, depth - whole); });
    for (int64_t p = 0; p < whole; p += kLanesOf<T>) step([&](const T* row) HWY_ATTR { return load(row + p); });
    BACKFLOW_UNROLL
    for (int i = 0; i < kRows; ++i) sum_each(sums[i], out + i * out_stride + column);
  }
}

constexpr int kRowVectors = kIsEmulated ? 2 : 8;

/// Adds the product of one row of A with `columns` of B, which fill more than kVectors - 1 vectors, to `totals`.
template <int kVectors, class T>
BACKFLOW_KERNEL void add_scaled_rows(const Strip<T>& a, const T* b, int64_t ldb, int64_t depth, int64_t columns,
                                     T* totals) {
  constexpr int64_t kLast = (kVectors - 1) * kLanesOf<T>;
  VectorOf<T> sums[1][kVectors];
  for_cells(sums, [&](VectorOf<T>& sum, int, int j) HWY_ATTR { sum = load(totals + j * kLanesOf<T>); });
  for (int64_t p = 0; p < depth; ++p, b += ldb) {
    const VectorOf<T> factor = splat<T>(a.data[p * a.depth_stride]);
    for_cells(sums, [&](VectorOf<T>& sum, int, int j) HWY_ATTR {
      sum = hn::MulAdd(factor, j < kVectors - 1 ? load(b + j * kLanesOf<T>) : load_up_to(b + kLast, columns - kLast),
                       sum);
    });
  }
  for_cells(sums, [&](VectorOf<T>& sum, int, int j) HWY_ATTR { store(sum, totals + j * kLanesOf<T>); });
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
