// One matrix product on one thread: the choice of an inner form, and the blocks that keep its operands in the cache.
#if defined(BACKFLOW_KERNELS_GEMM_ALONE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_ALONE_INL_H
#undef BACKFLOW_KERNELS_GEMM_ALONE_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_ALONE_INL_H
#endif

#include <cstring>

#include "kernels/gemm.h"
#include "kernels/gemm_blocks-inl.h"
#include "kernels/math-inl.h"
#include "kernels/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

// A strip of A stays in the first-level cache while a block of B streams by from the second. C is thus written
// along its rows, and A needs no packing unless it is transposed.
constexpr int64_t kBlockDepth = 256;
template <class T>
constexpr int64_t kBlockSize = 192 * 1024 / sizeof(T);
template <class T>
constexpr int64_t kFirstLevelSize = 24 * 1024 / sizeof(T);
/// An operand of more elements is unlikely to be in the second-level cache.
template <class T>
constexpr int64_t kDistantSize = 256 * 1024 / sizeof(T);
/// Rows that the prefetcher can follow at once.
constexpr int64_t kStreams = 32;

/// A product with nothing left implicit.
template <class T>
struct Product {
  int64_t m, n, k;
  Strip<T> a;
  /// Element (p, j) of B is b[p * b_depth_stride + j * b_column_stride]. If B is packed, that holds for the first
  /// column of each panel.
  const T* b;
  int64_t b_depth_stride, b_column_stride;
  bool packed;
  Destination<T> to;
  Activation activation;

  [[nodiscard]] Product part(Range rows, Range columns) const {
    Product part = *this;
    part.m = rows.size();
    part.n = columns.size();
    part.a.data += rows.begin * a.row_stride;
    part.b += columns.begin * b_column_stride;
    part.to = to.at(rows.begin, columns.begin);
    return part;
  }
};

template <class T>
HWY_INLINE Product<T> resolve(const Gemm& g, const GemmOperands<T>& operands, bool packed) {
  const auto given_or = [](int64_t given, int64_t dense) { return given != 0 ? given : dense; };
  return {.m = g.m,
          .n = g.n,
          .k = g.k,
          .a = g.transpose_a ? Strip<T>{operands.a, 1, given_or(g.lda, g.m)}
                             : Strip<T>{operands.a, given_or(g.lda, g.k), 1},
          .b = operands.b,
          .b_depth_stride = packed          ? kPanelWidthOf<T>
                            : g.transpose_b ? 1
                                            : given_or(g.ldb, g.n),
          .b_column_stride = packed          ? g.k
                             : g.transpose_b ? given_or(g.ldb, g.k)
                                             : 1,
          .packed = packed,
          .to = {operands.c, operands.addend, operands.bias, given_or(g.ldc, g.n),
                 given_or(g.ld_addend, g.addend_is_column ? 1 : g.n), static_cast<T>(g.alpha),
                 g.activation == Activation::kRelu, g.addend_is_column && g.n > 1},
          .activation = g.activation};
}

/// Copies a block of B into panels that lie end to end, with zeros after the last column, to the end of its vector.
template <class T>
void pack_panels(const Product<T>& p, Range depths, Range columns, T* out) {
  const int64_t depth = depths.size(), n = columns.size(), whole = n / kPanelWidthOf<T> * kPanelWidthOf<T>;
  const T* b = p.b + depths.begin * p.b_depth_stride + columns.begin * p.b_column_stride;
  if (p.b_column_stride != 1) {
    if (whole < n) std::fill_n(out + whole * depth, depth * kPanelWidthOf<T>, T{0});
    for (int64_t j = 0; j < n; j += kPanelWidthOf<T>) {
      transpose_strided(std::min(kPanelWidthOf<T>, n - j), depth, b + j * p.b_column_stride, p.b_column_stride,
                        out + j * depth, kPanelWidthOf<T>);
    }
    return;
  }
  // A few rows at a time, so that both the reads and the writes run along memory.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t ldb = p.b_depth_stride;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t last = std::min(depth, first + kRowsAtOnce);
    for (int64_t j = 0; j < whole; j += kPanelWidthOf<T>) {
      for (int64_t row = first; row < last; ++row) {
        BACKFLOW_UNROLL
        for (int64_t v = 0; v < kPanelWidthOf<T>; v += kLanesOf<T>)
          store(load(b + row * ldb + j + v), out + j * depth + row * kPanelWidthOf<T> + v);
      }
    }
    for (int64_t j = whole; j < n; j += kLanesOf<T>) {
      for (int64_t row = first; row < last; ++row) {
        store(load_up_to(b + row * ldb + j, n - j), out + whole * depth + row * kPanelWidthOf<T> + j - whole);
      }
    }
  }
}

/// Room for the subtotals of so many rows and columns of C: there, unless it holds the addend.
template <class T>
Subtotals<T> subtotals_for(const Destination<T>& to, int64_t rows, int64_t columns) {
  if (to.addend != to.c) return {to.c, to.ldc};
  thread_local Scratch<T> scratch;
  const int64_t stride = round_up(columns, kLineOf<T>);
  return {scratch.reserve(rows * stride), stride};
}

/// With one panel of B, no strip of A is read twice. Rows of doubles are then fastest in long runs, which the processor
/// fetches by itself.
template <class T>
bool streams_a(const Product<T>& p) {
  return std::is_same_v<T, double> && p.n <= kPanelWidthOf<T> && p.a.depth_stride == 1;
}

/// All rows of one block of C, which starts at `to`. `ahead` is for the next block of B, unless A has more need of it.
template <class T>
void multiply_block(const Product<T>& p, Range depths, Range columns, Panels<T> b, const Destination<T>& to,
                    Lookahead ahead) {
  constexpr int64_t kGathered = 8;
  static_assert(kTileRows <= kGathered);
  HWY_ALIGN T gathered[kBlockDepth * kGathered];
  const int64_t depth = depths.size();
  // The elements of a transposed strip lie a row apart, where they would evict one another.
  const bool gather =
      p.a.row_stride == 1 && depth * p.a.depth_stride > kFirstLevelSize<T> && columns.size() > 2 * kPanelWidthOf<T>;
  const bool fetches_a = p.a.depth_stride == 1 && p.m * p.k >= kDistantSize<T> && !streams_a(p);
  for (int64_t i = 0, height = 0; i < p.m; i += height) {
    height = next_height(p.m - i, kTileRows);
    Strip<T> a = p.a;
    a.data += i * a.row_stride + depths.begin * a.depth_stride;
    if (gather) {
      for (int64_t d = 0; d < depth; ++d) {
        const T* from = a.data + d * a.depth_stride;
        if (i + kGathered <= p.m) {
          std::memcpy(gathered + d * kGathered, from, kGathered * sizeof(T));
        } else {
          copy_floats(height, from, gathered + d * kGathered);
        }
      }
      a = {gathered, 1, kGathered};
    } else if (fetches_a && i + 2 * height <= p.m) {
      ahead = {a.data + height * a.row_stride, height, depth, a.row_stride,
               divide_up(columns.size(), kPanelWidthOf<T>)};
    }
    with_constant<kTileRows>(
        height, [&](auto rows) HWY_ATTR { outer_strip<rows>(a, b, depth, to.at(i, 0), columns.size(), ahead); });
  }
}

/// `in_place` reads B where it lies, which needs rows of whole vectors.
template <class T>
void multiply_blocks(const Product<T>& p, Range columns, int64_t depth_limit, bool in_place) {
  thread_local Scratch<T> scratch;
  const int64_t depth = even_block(p.k, depth_limit);
  const int64_t width = depth * columns.size() <= kBlockSize<T>
                            ? columns.size()
                            : even_block(columns.size(), kBlockSize<T> / depth, kPanelWidthOf<T>);
  for (int64_t j = columns.begin; j < columns.end; j += width) {
    const Range block{j, std::min(columns.end, j + width)};
    const Destination<T> to = p.to.at(0, j);
    const Subtotals<T> subtotals = depth < p.k ? subtotals_for(to, p.m, width) : Subtotals<T>();
    for (int64_t d = 0; d < p.k; d += depth) {
      if (d > 0 || j > columns.begin) stop_if_cancelled();
      const Range depths{d, std::min(p.k, d + depth)};
      Panels<T> b{p.b + d * p.b_depth_stride + j * p.b_column_stride, p.b_depth_stride,
                  kPanelWidthOf<T> * p.b_column_stride};
      Lookahead ahead;
      if (!in_place) {
        T* panels = scratch.reserve(depth * round_up(width, kPanelWidthOf<T>));
        pack_panels(p, depths, block, panels);
        b = {panels, kPanelWidthOf<T>, kPanelWidthOf<T> * depths.size()};
      } else if (!p.packed && p.k * p.b_depth_stride >= kDistantSize<T>) {
        ahead = {b.data + depths.size() * b.row_stride, std::min(depth, p.k - depths.end), block.size(), b.row_stride,
                 divide_up(p.m, kTileRows) * divide_up(block.size(), kPanelWidthOf<T>)};
      }
      multiply_block(p, depths, block, b, to.for_block(d == 0, depths.end == p.k, subtotals), ahead);
    }
  }
}

/// For one row of A, and a B whose rows are read where they lie, whatever their length.
template <class T>
void multiply_by_scaled_rows(const Product<T>& p) {
  constexpr int64_t kBand = 8192 / sizeof(T), kWidth = kRowVectors * kLanesOf<T>;
  HWY_ALIGN T sums[kBand], subtotals[kBand];
  const int64_t depth = even_block(p.k, kBlockDepth);
  for (int64_t left = 0; left < p.n; left += kBand) {
    const int64_t columns = std::min(kBand, p.n - left), streams = columns <= kWidth ? depth : kStreams;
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
void multiply_by_outer_products(const Product<T>& p) {
  // Bounds the memory for subtotals. B is packed again for each part, which at this height costs little.
  constexpr int64_t kTallestInPlace = 1536;
  if (p.m > kTallestInPlace && p.k > kBlockDepth && p.to.addend == p.to.c) {
    const int64_t parts = divide_up(p.m, kTallestInPlace);
    for (int64_t i = 0; i < parts; ++i) multiply_by_outer_products(p.part(piece(p.m, parts, i), {0, p.n}));
    return;
  }
  if (p.packed) return multiply_blocks(p, {0, p.n}, kBlockDepth, true);
  // Packing pays only if B is large enough to leave the cache and is read often.
  const bool small = p.k * p.b_depth_stride <= kFirstLevelSize<T>;
  int64_t in_place = 0;
  if (p.b_column_stride == 1 && (small || p.m <= 3 * kTileRows)) {
    in_place = p.n % kLanesOf<T> == 0 ? p.n : p.n / kPanelWidthOf<T> * kPanelWidthOf<T>;
    multiply_blocks(p, {0, in_place}, small ? kBlockDepth : kStreams, true);
  }
  if (in_place == p.n) return;
  if (p.m == 1 && p.b_column_stride == 1) return multiply_by_scaled_rows(p.part({0, 1}, {in_place, p.n}));
  multiply_blocks(p, {in_place, p.n}, streams_a(p) ? 3 * kBlockDepth : kBlockDepth, false);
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
    const Subtotals<T> subtotals = depth < p.k ? subtotals_for(band, rows, p.n) : Subtotals<T>();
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
  const int64_t dot = p.m * round_up(p.n, kDotColumns) * (divide_up(p.k, kLanesOf<T>) * 17 / 16 + 4);
  const int64_t outer = divide_up(p.n, kLanesOf<T>) * p.k * (p.m + 6);
  return dot <= outer;
}

template <class T>
void activate(const Product<T>& p) {
  const bool dense = p.to.ldc == p.n;
  const int64_t rows = dense ? 1 : p.m, count = dense ? p.m * p.n : p.n;
  for (int64_t i = 0; i < rows; ++i) {
    T* c = p.to.c + i * p.to.ldc;
    if (p.activation == Activation::kTanh) {
      map_bundles<tanh>(count, c, c);
    } else {
      map_bundles<sigmoid>(count, c, c);
    }
  }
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
    multiply_by_outer_products(p);
  }
  if (p.activation == Activation::kTanh || p.activation == Activation::kSigmoid) activate(p);
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
