// The two inner forms of a matrix product: tiles of outer products, and tiles of dot products.
#if defined(BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H
#undef BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_BLOCKS_INL_H
#endif

#include <algorithm>

#include "kernels/tile-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// Where the blocks of a product that is cut along k add up.
struct Subtotals {
  float* data = nullptr;
  int64_t stride = 0;
};

/// Where sums go, and what is done to them on the way.
struct Destination {
  float* c;
  const float* addend;
  const float* bias;
  int64_t ldc, ld_addend;
  float alpha;
  bool relu;
  Subtotals earlier;  ///< If any, they are added first of all.

  [[nodiscard]] HWY_INLINE Destination at(int64_t row, int64_t column) const {
    Destination moved = *this;
    moved.c += row * ldc + column;
    if (addend != nullptr) moved.addend += row * ld_addend + column;
    if (bias != nullptr) moved.bias += column;
    if (earlier.data != nullptr) moved.earlier.data += row * earlier.stride + column;
    return moved;
  }

  /// For one block of a product that is cut along k. Only the last meets the addend, which may be a weight so large
  /// that it would round each block away.
  [[nodiscard]] HWY_INLINE Destination for_block(bool first, bool last, Subtotals subtotals) const {
    Destination to = last ? *this : Destination{.c = subtotals.data, .ldc = subtotals.stride, .alpha = 1};
    if (!first) to.earlier = subtotals;
    return to;
  }

  /// Finishes up to a vector of one row.
  HWY_INLINE void write(Vector sum, int64_t row, int64_t column, int64_t count) const {
    if (earlier.data != nullptr) sum += load_up_to(earlier.data + row * earlier.stride + column, count);
    sum = hn::MulAdd(sum, splat(alpha),
                     addend != nullptr ? load_up_to(addend + row * ld_addend + column, count) : zero());
    if (bias != nullptr) sum += load_up_to(bias + column, count);
    store_up_to(relu ? HWY_NAMESPACE::relu(sum) : sum, c + row * ldc + column, count);
  }
};

/// Finishes sums that were left in memory.
HWY_NOINLINE inline void write_sums(const Destination& destination, int64_t row, int64_t column, const float* sums,
                                    int64_t stride, int64_t rows, int64_t columns) {
  const Destination to = destination.at(row, column);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes) to.write(load(sums + i * stride + j), i, j, columns - j);
  }
}

/// Rows of memory that are needed next. Each tile fetches a few of their cache lines, so that they arrive while the
/// processor computes.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const float* data, int64_t rows, int64_t width, int64_t stride, int64_t tiles)
      : row_(data),
        width_(width),
        stride_(stride),
        left_(rows * divide_up(width, kLineFloats)),
        each_(divide_up(left_, tiles)) {}

  HWY_INLINE void fetch_some() {
    if (left_ == 0) return;
    const int64_t count = std::min(each_, left_);
    const float* row = row_;
    int64_t at = at_;
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(row + at, 0, 2);
      at += kLineFloats;
      if (at < width_) continue;
      at = 0;
      row += stride_;
    }
    row_ = row;
    at_ = at;
    left_ -= count;
  }

 private:
  const float* row_ = nullptr;
  int64_t width_ = 0, stride_ = 0, left_ = 0, each_ = 0, at_ = 0;
};

/// A few rows of A, where element (i, p) is data[i * row_stride + p * depth_stride].
struct Strip {
  const float* data;
  int64_t row_stride, depth_stride;
};

template <int kRows, int kVectors>
HWY_INLINE void outer_tile(const Strip& a, Panels b, int64_t depth, const Destination& to, int64_t column,
                           int64_t columns) {
  const float* rows[kRows];
  BACKFLOW_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = a.data + i * a.row_stride;
  Vector sums[kRows][kVectors];
  for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = zero(); });
  multiply_tile(rows, Strided{a.depth_stride}, b, depth, sums);

  if (HWY_UNLIKELY(columns < kVectors * kLanes)) {
    HWY_ALIGN float spilled[kRows][kVectors * kLanes];
    for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR { store(sum, &spilled[i][j * kLanes]); });
    return write_sums(to, 0, column, spilled[0], kVectors * kLanes, kRows, columns);
  }
  if (to.earlier.data != nullptr) {
    const float* earlier = to.earlier.data + column;
    for_cells(sums,
              [&](Vector& sum, int i, int j) HWY_ATTR { sum += load(earlier + i * to.earlier.stride + j * kLanes); });
  }
  const Vector alpha = splat(to.alpha);
  if (to.addend != nullptr) {
    const float* addend = to.addend + column;
    for_cells(sums, [&](Vector& sum, int i, int j)
                        HWY_ATTR { sum = hn::MulAdd(sum, alpha, load(addend + i * to.ld_addend + j * kLanes)); });
  } else if (to.alpha != 1) {
    for_cells(sums, [&](Vector& sum, int, int) HWY_ATTR { sum *= alpha; });
  }
  if (to.bias != nullptr) {
    for_cells(sums, [&](Vector& sum, int, int j) HWY_ATTR { sum += load(to.bias + column + j * kLanes); });
  }
  if (to.relu) for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = relu(sum); });
  float* c = to.c + column;
  const int64_t ldc = to.ldc;
  for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR { store(sum, c + i * ldc + j * kLanes); });
}

/// kRows whole rows of a block of C.
template <int kRows>
BACKFLOW_KERNEL void outer_strip(const Strip& a, const Panels& panels, int64_t depth, const Destination& to,
                                 int64_t columns, Lookahead& ahead) {
  Panels b = panels;
  int64_t j = 0;
  if constexpr (!kIsEmulated && kRows * kTileVectors <= 4) {  // Too few sums to hide latency: take two panels.
    for (; j + 2 * kPanelWidth <= columns; j += 2 * kPanelWidth, b.data += 2 * b.panel_stride) {
      ahead.fetch_some();
      outer_tile<kRows, 2 * kTileVectors>(a, b, depth, to, j, 2 * kPanelWidth);
    }
  }
  for (; columns - j > kPanelWidth - kLanes; j += kPanelWidth, b.data += b.panel_stride) {
    ahead.fetch_some();
    outer_tile<kRows, kTileVectors>(a, b, depth, to, j, columns - j);
  }
  if (j >= columns) return;
  ahead.fetch_some();
  with_constant<kTileVectors - 1>((columns - j + kLanes - 1) / kLanes, [&](auto vectors) HWY_ATTR {
    outer_tile<kRows, vectors>(a, b, depth, to, j, columns - j);
  });
}

constexpr int kDotRows = kIsEmulated ? 1 : kHas32Registers ? 5 : 3;
constexpr int kDotColumns = 4;
using Quad = hn::FixedTag<float, kDotColumns>;

template <class D>
HWY_INLINE hn::Vec<Quad> add_blocks(D /*tag*/, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == kDotColumns) {
    return v;
  } else {
    const hn::Half<D> half;
    return add_blocks(half, hn::LowerHalf(half, v) + hn::UpperHalf(half, v));
  }
}

/// Lane j is the sum of the lanes of v[j].
HWY_INLINE hn::Vec<Quad> sum_each(const Vector (&v)[kDotColumns]) {
  const Vector left = hn::InterleaveLower(kFloats, v[0], v[1]) + hn::InterleaveUpper(kFloats, v[0], v[1]);
  const Vector right = hn::InterleaveLower(kFloats, v[2], v[3]) + hn::InterleaveUpper(kFloats, v[2], v[3]);
  return add_blocks(kFloats, lower_pairs(kFloats, left, right) + upper_pairs(kFloats, left, right));
}

/// The dot products of kRows rows of A with `columns` rows of B, rounded up to a multiple of kDotColumns.
template <int kRows>
BACKFLOW_KERNEL void dot_strip(const float* a, int64_t lda, const float* b, int64_t ldb, int64_t depth, int64_t columns,
                               float* out, int64_t out_stride) {
  for (int64_t column = 0; column < columns; column += kDotColumns) {
    const float* b_rows[kDotColumns];
    BACKFLOW_UNROLL
    for (int j = 0; j < kDotColumns; ++j) b_rows[j] = b + std::min(column + j, columns - 1) * ldb;
    Vector sums[kRows][kDotColumns];
    for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = zero(); });
    const auto step = [&](const auto& read) HWY_ATTR {
      Vector left[kRows];
      BACKFLOW_UNROLL
      for (int i = 0; i < kRows; ++i) left[i] = read(a + i * lda);
      BACKFLOW_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        const Vector right = read(b_rows[j]);
        BACKFLOW_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i][j] = hn::MulAdd(left[i], right, sums[i][j]);
      }
    };
    const int64_t whole = depth / kLanes * kLanes;
    if (whole < depth) step([&](const float* row) HWY_ATTR { return load_first(kFloats, row + whole, depth - whole); });
    for (int64_t p = 0; p < whole; p += kLanes) step([&](const float* row) HWY_ATTR { return load(row + p); });
    BACKFLOW_UNROLL
    for (int i = 0; i < kRows; ++i) hn::StoreU(sum_each(sums[i]), Quad(), out + i * out_stride + column);
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
