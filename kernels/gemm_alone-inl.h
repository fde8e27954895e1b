// One matrix product on one thread: the choice of an inner form, and the forms for thin products.
#if defined(BACKFLOW_KERNELS_GEMM_ALONE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_ALONE_INL_H
#undef BACKFLOW_KERNELS_GEMM_ALONE_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_ALONE_INL_H
#endif

#include <algorithm>

#include "kernels/gemm_outer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// For one row of A, and a B whose rows are read where they lie, whatever their length.
template <class T>
void multiply_by_scaled_rows(const Product<T>& p) {
  // Memory delivers most from a few long runs.
  constexpr int64_t kBand = 128 * 1024 / sizeof(T), kWidth = kRowVectors * kLanesOf<T>, kRuns = 8;
  thread_local Scratch<T> scratch;
  const int64_t room = round_up(std::min(kBand, p.n), kLineOf<T>);
  T *const sums = scratch.reserve(2 * room), *const subtotals = sums + room;
  const int64_t depth = even_block(p.k, kBlockDepth);
  for (int64_t left = 0; left < p.n; left += kBand) {
    const int64_t columns = std::min(kBand, p.n - left), streams = columns <= kWidth ? depth : kRuns;
    for (int64_t first = 0; first < p.k; first += depth) {
      if (left + first > 0) stop_if_cancelled();
      const int64_t end = std::min(p.k, first + depth);
      std::fill_n(sums, round_up(columns, kLanesOf<T>), T{0});
      for (int64_t d = first; d < end; d += streams) {
        const Strip<T> a{p.a.data + d * p.a.depth_stride, 0, p.a.depth_stride};
        for (int64_t j = 0; j < columns; j += kWidth) {
          const int64_t width = std::min(kWidth, columns - j);
          with_constant<kRowVectors>(divide_up(width, kLanesOf<T>), [&](auto vectors) HWY_ATTR {
            add_scaled_rows<vectors>(a, p.b + d * p.b_depth_stride + left + j, p.b_depth_stride,
                                     std::min(streams, end - d), width, sums + j);
          });
        }
      }
      write_sums(p.to.at(0, left).for_block(first == 0, end == p.k, {subtotals, 0}), 0, 0, sums, 0, 1, columns);
    }
  }
}

template <class T>
HWY_INLINE void multiply_in_place_or_packed(const Product<T>& p) {
  if (p.packed) return multiply_blocks(p, {0, p.n}, kBlockDepth, true);
  // Packing pays only if B is large enough to leave the cache and is read often.
  const bool small = p.k * p.b_depth_stride <= kFirstLevelSize<T>;
  int64_t in_place = 0;
  if (p.b_column_stride == 1 && (small || (p.m <= 3 * kTileRows && (p.m > 1 || !p.is_b_distant)))) {
    in_place = p.n % kLanesOf<T> == 0 ? p.n : p.n / kPanelWidthOf<T> * kPanelWidthOf<T>;
    multiply_blocks(p, {0, in_place}, small ? kBlockDepth : kStreams, true);
  }
  if (in_place == p.n) return;
  if (p.m == 1 && p.b_column_stride == 1) return multiply_by_scaled_rows(p.part({0, 1}, {in_place, p.n}));
  multiply_blocks(p, {in_place, p.n}, streams_a(p) ? 3 * kBlockDepth : kBlockDepth, false);
}

/// Unlike the other forms, it also finishes C.
template <class T>
void multiply_by_outer_products(const Product<T>& p) {
  // Bounds the memory for subtotals and for gathered strips. B is packed again for each part, which at these heights
  // costs little.
  constexpr int64_t kTallest = 1536, kLowest = 384;
  int64_t tallest = p.k > kBlockDepth ? kTallest : p.m;
  if (gathers_a(p, p.k, p.n) && p.n * kBlockDepth > kBlockSize<T> && p.k * kLowest <= kMostKept<T>)
    tallest = std::min(tallest, kMostKept<T> / p.k);
  if (p.m > tallest) {
    const int64_t parts = divide_up(p.m, tallest);
    for (int64_t i = 0; i < parts; ++i) multiply_by_outer_products(p.part(piece(p.m, parts, i), {0, p.n}));
    return;
  }
  multiply_in_place_or_packed(p);
  if (p.is_unfinished() && !finishes_strips(p)) finish(p);
}

/// For A and B that both run along k. Nothing is packed, but each result costs a sum across lanes.
template <class T>
void multiply_by_dot_products(const Product<T>& p) {
  constexpr int64_t kDepth = 1024, kRows = 64, kColumns = 64;
  HWY_ALIGN T sums[kRows * kColumns + kLanesOf<T>];
  const int64_t depth = even_block(p.k, kDepth, kLineOf<T>), lda = p.a.row_stride, ldb = p.b_column_stride;
  const int64_t height = even_block(p.m, kRows);
  // These rows of B stay in the first-level cache while A streams by.
  const int64_t group = p.m <= kDotRows || depth * kColumns <= kFirstLevelSize<T>
                            ? kColumns
                            : std::max<int64_t>(1, kFirstLevelSize<T> * 2 / 3 / kDotColumns / depth) * kDotColumns;
  for (int64_t top = 0; top < p.m; top += height) {
    const int64_t rows = std::min(height, p.m - top);
    const Destination<T> band = p.to.at(top, 0);
    const Subtotals<T> subtotals = depth < p.k ? subtotals_for<T>(rows, p.n) : Subtotals<T>();
    for (int64_t d = 0; d < p.k; d += depth) {
      const Destination<T> to = band.for_block(d == 0, d + depth >= p.k, subtotals);
      for (int64_t left = 0; left < p.n; left += kColumns) {
        if (top + d + left > 0) stop_if_cancelled();
        const int64_t columns = std::min(kColumns, p.n - left);
        for (int64_t j = 0; j < columns; j += group) {
          for (int64_t i = 0, strip = 0; i < rows; i += strip) {
            strip = next_height(rows - i, kDotRows);
            with_constant<kDotRows>(strip, [&](auto count) HWY_ATTR {
              dot_strip<count>(p.a.data + (top + i) * lda + d, lda, p.b + (left + j) * ldb + d, ldb,
                               std::min(depth, p.k - d), std::min(group, columns - j), sums + i * kColumns + j,
                               kColumns);
            });
          }
        }
        write_sums(to, 0, left, sums, kColumns, rows, columns);
      }
    }
  }
}

/// Compares the two forms by a rough count of vector operations.
template <class T>
bool prefers_dot_products(const Product<T>& p) {
  if (p.packed || p.a.depth_stride != 1 || p.b_depth_stride != 1) return false;
  // Only outer products fetch a distant B while they compute.
  if (p.m > 2 * kDotRows && p.is_b_distant && p.n >= 4 * kPanelWidthOf<T>) return false;
  const int64_t dot = p.m * round_up(p.n, kDotColumns) * (divide_up(p.k, kLanesOf<T>) * 17 / 16 + 4);
  const int64_t outer = divide_up(p.n, kLanesOf<T>) * p.k * (p.m + 6);
  return dot <= outer;
}

/// Each row of C is a multiple of the one row of B, as when a weight is updated for one example.
template <class T>
BACKFLOW_KERNEL void multiply_rank_one(const Product<T>& p) {
  const Destination<T> to = p.to;
  for (int64_t i = 0; i < p.m; ++i) {
    const VectorOf<T> factor = splat<T>(p.a.data[i * p.a.row_stride] * to.alpha);
    const auto add = [factor](VectorOf<T> b, VectorOf<T> addend) HWY_ATTR { return hn::MulAdd(factor, b, addend); };
    map(p.n, to.c + i * to.ldc, add, p.b, to.addend + i * to.ld_addend);
  }
}

template <class T>
bool is_dense_column(const Product<T>& p) {
  return p.n == 1 && p.m > 1 && p.to.ldc == 1 && (p.to.addend == nullptr || p.to.ld_addend == 1);
}

/// A matrix times a vector would use one lane, or one column of a tile. Its transpose has the same elements, and uses
/// them all.
template <class T>
void multiply_column_as_row(const Product<T>& p) {
  constexpr int64_t kBand = 8192 / sizeof(T);
  T bias[kBand];
  if (p.to.bias != nullptr) std::fill_n(bias, std::min(kBand, p.m), *p.to.bias);
  for (int64_t top = 0; top < p.m; top += kBand) {
    if (top > 0) stop_if_cancelled();
    Product<T> row{.m = 1,
                   .n = std::min(kBand, p.m - top),
                   .k = p.k,
                   .a = {p.b, 0, p.b_depth_stride},
                   .b = p.a.data + top * p.a.row_stride,
                   .b_depth_stride = p.a.depth_stride,
                   .b_column_stride = p.a.row_stride,
                   .to = p.to.at(top, 0)};
    if (p.to.bias != nullptr) row.to.bias = bias;
    // Outer products would have to transpose the matrix, which for doubles costs twice as much.
    if (prefers_dot_products(std::is_same_v<T, double> ? row : p)) {
      multiply_by_dot_products(row);
    } else if (row.b_column_stride == 1) {
      multiply_by_scaled_rows(row);
    } else {
      multiply_by_outer_products(row);
    }
  }
}

template <class T>
void multiply_alone(const Product<T>& p) {
  if (p.k == 0) {
    const T zeros[kLanesOf<T>] = {};
    for (int64_t j = 0; j < p.n; j += kLanesOf<T>)
      write_sums(p.to, 0, j, zeros, 0, p.m, std::min(kLanesOf<T>, p.n - j));
  } else if (p.k == 1 && p.b_column_stride == 1 && p.to.addend != nullptr && !p.to.addend_is_column &&
             p.to.bias == nullptr && !p.to.relu) {
    multiply_rank_one(p);
  } else if (is_dense_column(p)) {
    multiply_column_as_row(p);
  } else if (prefers_dot_products(p)) {
    multiply_by_dot_products(p);
  } else {
    return multiply_by_outer_products(p);
  }
  if (p.is_unfinished()) finish(p);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
