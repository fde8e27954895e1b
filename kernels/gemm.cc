#include "kernels/gemm.h"

#include <cstring>
#include <tuple>

#include "kernels/targets.h"
#include "kernels/transpose.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm.cc"
#include <hwy/foreach_target.h>

#include "kernels/gemm_blocks-inl.h"
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

// A strip of A stays in the first-level cache while a block of B streams by from the second. C is thus written
// along its rows, and A needs no packing unless it is transposed.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockFloats = 48 * 1024;
constexpr int64_t kFirstLevelFloats = 6 * 1024;
/// An operand of more floats is unlikely to be in the second-level cache.
constexpr int64_t kDistantFloats = 64 * 1024;

/// A product with nothing left implicit.
struct Product {
  int64_t m, n, k;
  Strip a;
  /// Element (p, j) of B is b[p * b_depth_stride + j * b_column_stride]. If B is packed, that holds for the first
  /// column of each panel.
  const float* b;
  int64_t b_depth_stride, b_column_stride;
  bool packed;
  Destination to;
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

HWY_INLINE Product resolve(const Gemm& g, const GemmOperands& operands, bool packed) {
  const auto given_or = [](int64_t given, int64_t dense) { return given != 0 ? given : dense; };
  return {.m = g.m,
          .n = g.n,
          .k = g.k,
          .a = g.transpose_a ? Strip{operands.a, 1, given_or(g.lda, g.m)} : Strip{operands.a, given_or(g.lda, g.k), 1},
          .b = operands.b,
          .b_depth_stride = packed          ? kPanelWidth
                            : g.transpose_b ? 1
                                            : given_or(g.ldb, g.n),
          .b_column_stride = packed          ? g.k
                             : g.transpose_b ? given_or(g.ldb, g.k)
                                             : 1,
          .packed = packed,
          .to = {operands.c, operands.addend, operands.bias, given_or(g.ldc, g.n), given_or(g.ld_addend, g.n), g.alpha,
                 g.activation == Activation::kRelu},
          .activation = g.activation};
}

/// Copies a block of B into panels that lie end to end, with zeros after the last column.
void pack_panels(const Product& p, Range depths, Range columns, float* out) {
  const int64_t depth = depths.size(), n = columns.size(), whole = n / kPanelWidth * kPanelWidth;
  const float* b = p.b + depths.begin * p.b_depth_stride + columns.begin * p.b_column_stride;
  if (whole < n) std::fill_n(out + whole * depth, depth * kPanelWidth, 0.0f);
  if (p.b_column_stride != 1) {
    for (int64_t j = 0; j < n; j += kPanelWidth) {
      transpose_strided(std::min(kPanelWidth, n - j), depth, b + j * p.b_column_stride, p.b_column_stride,
                        out + j * depth, kPanelWidth);
    }
    return;
  }
  // A few rows at a time, so that both the reads and the writes run along memory.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t ldb = p.b_depth_stride;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t last = std::min(depth, first + kRowsAtOnce);
    for (int64_t j = 0; j < whole; j += kPanelWidth) {
      for (int64_t row = first; row < last; ++row) {
        BACKFLOW_UNROLL
        for (int64_t v = 0; v < kPanelWidth; v += kLanes)
          store(load(b + row * ldb + j + v), out + j * depth + row * kPanelWidth + v);
      }
    }
    for (int64_t j = whole; j < n; j += kLanes) {
      for (int64_t row = first; row < last; ++row) {
        store(load_up_to(b + row * ldb + j, n - j), out + whole * depth + row * kPanelWidth + j - whole);
      }
    }
  }
}

/// Room for the subtotals of so many rows and columns of C: there, unless it holds the addend.
Subtotals subtotals_for(const Destination& to, int64_t rows, int64_t columns) {
  if (to.addend != to.c) return {to.c, to.ldc};
  thread_local Scratch<float> scratch;
  const int64_t stride = round_up(columns, kLineFloats);
  return {scratch.reserve(rows * stride), stride};
}

/// All rows of one block of C, which starts at `to`. `ahead` is for the next block of B, unless A has more need of it.
void multiply_block(const Product& p, Range depths, Range columns, Panels b, const Destination& to, Lookahead ahead) {
  constexpr int64_t kGathered = 8;
  static_assert(kTileRows <= kGathered);
  HWY_ALIGN float gathered[kBlockDepth * kGathered];
  const int64_t depth = depths.size();
  // The elements of a transposed strip lie a row apart, where they would evict one another.
  const bool gather =
      p.a.row_stride == 1 && depth * p.a.depth_stride > kFirstLevelFloats && columns.size() > 2 * kPanelWidth;
  const bool fetches_a = p.a.depth_stride == 1 && p.m * p.k >= kDistantFloats;
  for (int64_t i = 0, height = 0; i < p.m; i += height) {
    height = next_height(p.m - i, kTileRows);
    Strip a = p.a;
    a.data += i * a.row_stride + depths.begin * a.depth_stride;
    if (gather) {
      for (int64_t d = 0; d < depth; ++d) {
        const float* from = a.data + d * a.depth_stride;
        if (i + kGathered <= p.m) {
          std::memcpy(gathered + d * kGathered, from, kGathered * sizeof(float));
        } else {
          copy_floats(height, from, gathered + d * kGathered);
        }
      }
      a = {gathered, 1, kGathered};
    } else if (fetches_a && i + 2 * height <= p.m) {
      ahead = {a.data + height * a.row_stride, height, depth, a.row_stride, divide_up(columns.size(), kPanelWidth)};
    }
    with_constant<kTileRows>(
        height, [&](auto rows) HWY_ATTR { outer_strip<rows>(a, b, depth, to.at(i, 0), columns.size(), ahead); });
  }
}

/// `in_place` reads B where it lies, which needs rows of whole vectors.
void multiply_blocks(const Product& p, Range columns, int64_t depth_limit, bool in_place) {
  thread_local Scratch<float> scratch;
  const int64_t depth = even_block(p.k, depth_limit);
  const int64_t width = depth * columns.size() <= kBlockFloats
                            ? columns.size()
                            : even_block(columns.size(), kBlockFloats / depth, kPanelWidth);
  for (int64_t j = columns.begin; j < columns.end; j += width) {
    const Range block{j, std::min(columns.end, j + width)};
    const Destination to = p.to.at(0, j);
    const Subtotals subtotals = depth < p.k ? subtotals_for(to, p.m, width) : Subtotals();
    for (int64_t d = 0; d < p.k; d += depth) {
      if (d > 0 || j > columns.begin) stop_if_cancelled();
      const Range depths{d, std::min(p.k, d + depth)};
      Panels b{p.b + d * p.b_depth_stride + j * p.b_column_stride, p.b_depth_stride, kPanelWidth * p.b_column_stride};
      Lookahead ahead;
      if (!in_place) {
        float* panels = scratch.reserve(depth * round_up(width, kPanelWidth));
        pack_panels(p, depths, block, panels);
        b = {panels, kPanelWidth, kPanelWidth * depths.size()};
      } else if (!p.packed && p.k * p.b_depth_stride >= kDistantFloats) {
        ahead = {b.data + depths.size() * b.row_stride, std::min(depth, p.k - depths.end), block.size(), b.row_stride,
                 divide_up(p.m, kTileRows) * divide_up(block.size(), kPanelWidth)};
      }
      multiply_block(p, depths, block, b, to.for_block(d == 0, depths.end == p.k, subtotals), ahead);
    }
  }
}

void multiply_by_outer_products(const Product& p) {
  // Bounds the memory for subtotals. B is packed again for each part, which at this height costs little.
  constexpr int64_t kTallestInPlace = 1536;
  if (p.m > kTallestInPlace && p.k > kBlockDepth && p.to.addend == p.to.c) {
    const int64_t parts = divide_up(p.m, kTallestInPlace);
    for (int64_t i = 0; i < parts; ++i) multiply_by_outer_products(p.part(piece(p.m, parts, i), {0, p.n}));
    return;
  }
  if (p.packed) return multiply_blocks(p, {0, p.n}, kBlockDepth, true);
  // Packing pays only if B is large enough to leave the cache and is read often.
  const bool small = p.k * p.b_depth_stride <= kFirstLevelFloats;
  int64_t in_place = 0;
  if (p.b_column_stride == 1 && (small || p.m <= 3 * kTileRows)) {
    in_place = p.n % kLanes == 0 ? p.n : p.n / kPanelWidth * kPanelWidth;
    constexpr int64_t kStreams = 32;  // Rows that the prefetcher can follow at once.
    multiply_blocks(p, {0, in_place}, small ? kBlockDepth : kStreams, true);
  }
  if (in_place < p.n) multiply_blocks(p, {in_place, p.n}, kBlockDepth, false);
}

/// For A and B that both run along k. Nothing is packed, but each result costs a sum across lanes.
void multiply_by_dot_products(const Product& p) {
  constexpr int64_t kDepth = 1024, kRows = 64, kColumns = 64;
  HWY_ALIGN float sums[kRows * kColumns + kLanes];
  const int64_t depth = even_block(p.k, kDepth, kLineFloats), lda = p.a.row_stride, ldb = p.b_column_stride;
  const int64_t height = even_block(p.m, kRows);
  // These rows of B stay in the first-level cache while A streams by.
  const int64_t group = p.m <= kDotRows || depth * kColumns <= kFirstLevelFloats
                            ? kColumns
                            : std::max<int64_t>(1, kFirstLevelFloats * 2 / 3 / kDotColumns / depth) * kDotColumns;
  for (int64_t top = 0; top < p.m; top += height) {
    const int64_t rows = std::min(height, p.m - top);
    const Destination band = p.to.at(top, 0);
    const Subtotals subtotals = depth < p.k ? subtotals_for(band, rows, p.n) : Subtotals();
    for (int64_t d = 0; d < p.k; d += depth) {
      const Destination to = band.for_block(d == 0, d + depth >= p.k, subtotals);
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
bool prefers_dot_products(const Product& p) {
  if (p.packed || p.a.depth_stride != 1 || p.b_depth_stride != 1) return false;
  const int64_t dot = p.m * round_up(p.n, kDotColumns) * (divide_up(p.k, kLanes) * 17 / 16 + 4);
  const int64_t outer = divide_up(p.n, kLanes) * p.k * (p.m + 6);
  return dot <= outer;
}

void activate(const Product& p) {
  const bool dense = p.to.ldc == p.n;
  const int64_t rows = dense ? 1 : p.m, count = dense ? p.m * p.n : p.n;
  for (int64_t i = 0; i < rows; ++i) {
    float* c = p.to.c + i * p.to.ldc;
    if (p.activation == Activation::kTanh) {
      map_bundles<tanh>(count, c, c);
    } else {
      map_bundles<sigmoid>(count, c, c);
    }
  }
}

/// Each row of C is a multiple of the one row of B, as when a weight is updated for one example.
BACKFLOW_KERNEL void multiply_rank_one(const Product& p) {
  const Destination to = p.to;
  for (int64_t i = 0; i < p.m; ++i) {
    const Vector factor = splat(p.a.data[i * p.a.row_stride] * to.alpha);
    const auto add = [factor](Vector b, Vector addend) HWY_ATTR { return hn::MulAdd(factor, b, addend); };
    map(p.n, to.c + i * to.ldc, add, p.b, to.addend + i * to.ld_addend);
  }
}

void multiply_alone(const Product& p) {
  if (p.k == 0) {
    const float zeros[kLanes] = {};
    for (int64_t j = 0; j < p.n; j += kLanes) write_sums(p.to, 0, j, zeros, 0, p.m, std::min(kLanes, p.n - j));
  } else if (p.k == 1 && p.b_column_stride == 1 && p.to.addend != nullptr && p.to.bias == nullptr && !p.to.relu) {
    multiply_rank_one(p);
  } else if (prefers_dot_products(p)) {
    multiply_by_dot_products(p);
  } else {
    multiply_by_outer_products(p);
  }
  if (p.activation == Activation::kTanh || p.activation == Activation::kSigmoid) activate(p);
}

/// In the unit of kTaskWork. A thin product is bound by reading B or writing C.
int64_t work_of(int64_t m, int64_t n, int64_t k) { return (m + 4) * n * (k + 4) / kLanes; }

/// For a product that is much deeper than its result is large, as is the gradient of a weight over a batch. Nothing is
/// packed twice, and each thread reads the rows that it has just made.
void multiply_in_slices(const Product& p, int64_t tasks) {
  thread_local Scratch<float> scratch;
  const int64_t size = round_up(p.m * p.n, kLineFloats);
  float* const sums = scratch.reserve(tasks * size);
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    const Range depths = piece(p.k, tasks, task);
    Product slice = p;
    slice.k = depths.size();
    slice.a.data += depths.begin * p.a.depth_stride;
    slice.b += depths.begin * p.b_depth_stride;
    slice.to = {.c = sums + task * size, .ldc = p.n, .alpha = 1};
    multiply_alone(slice);
  });
  for_ranges(p.m, 2 * tasks * size, 1, [&](Range rows) HWY_ATTR {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      for (int64_t j = 0; j < p.n; j += kLanes) {
        Vector sum = zero();
        for (int64_t task = 0; task < tasks; ++task) sum += load_up_to(sums + task * size + i * p.n + j, p.n - j);
        p.to.write(sum, i, j, p.n - j);
      }
    }
  });
}

void multiply(const Gemm& g, const GemmOperands& operands, bool packed) {
  if (g.m == 0 || g.n == 0) return;
  const Product p = resolve(g, operands, packed);
  const int64_t panels = divide_up(p.n, kPanelWidth), strips = divide_up(p.m, kTileRows);
  const int64_t tasks = task_count(work_of(p.m, p.n, p.k), panels * strips);
  if (tasks == 1) return multiply_alone(p);
  if (g.transpose_a && g.activation == Activation::kNone && p.k >= tasks * std::max(p.m, p.n))
    return multiply_in_slices(p, tasks);

  // Each thread packs its own columns of B, so cutting rows repeats that work; but it keeps the rows of C, and of a
  // weight that is being updated, with the thread that next reads them.
  int64_t row_parts = 1, column_parts = 1, least = INT64_MAX;
  for (int64_t across = 1; across <= std::min(tasks, panels); ++across) {
    const int64_t down = std::min(tasks / across, strips);
    const int64_t cost = (divide_up(p.m, down) + (packed ? 2 : 4)) * (divide_up(panels, across) * kPanelWidth + 8) *
                         (across > 1 ? 33 : 32);
    if (cost < least) std::tie(least, row_parts, column_parts) = std::tuple(cost, down, across);
  }
  parallel_for(row_parts * column_parts, [&](int64_t task) HWY_ATTR {
    multiply_alone(
        p.part(piece(p.m, row_parts, task / column_parts), piece(p.n, column_parts, task % column_parts, kPanelWidth)));
  });
}

void fetch_operands(const Product& p) {
  const auto fetch = [](const float* data, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride)
                         HWY_ATTR {
                           (column_stride == 1 ? Lookahead(data, rows, columns, row_stride, 1)
                                               : Lookahead(data, columns, rows, column_stride, 1))
                               .fetch_some();
                         };
  fetch(p.b, p.k, p.n, p.b_depth_stride, p.b_column_stride);
  fetch(p.a.data, p.m, p.k, p.a.row_stride, p.a.depth_stride);
  fetch(p.to.c, p.m, p.n, p.to.ldc, 1);
}

void multiply_batch(const Gemm& g, const GemmOperands& operands, const BatchAxis& outer, const BatchAxis& inner) {
  const int64_t count = outer.count * inner.count;

  const int64_t each = work_of(g.m, g.n, g.k);
  const auto operands_at = [&](int64_t index) {
    const int64_t i = index / inner.count, j = index % inner.count;
    GemmOperands one = operands;
    one.a += i * outer.a + j * inner.a;
    one.b += i * outer.b + j * inner.b;
    one.c += i * outer.c + j * inner.c;
    if (one.addend != nullptr) one.addend += i * outer.addend + j * inner.addend;
    return one;
  };
  // A small product ends before the processor has learned where its rows lie.
  const int64_t floats = g.m * g.k + g.k * g.n + g.m * g.n;
  const bool fetches = floats < kDistantFloats / 2 && count * floats >= kDistantFloats;
  for_ranges(count, is_even_split(count) || each < 2 * kTaskWork ? count * each : 0, 1, [&](Range range) HWY_ATTR {
    for (int64_t index = range.begin; index < range.end; ++index) {
      stop_if_cancelled();
      if (fetches) fetch_operands(resolve(g, operands_at(index), false));
      multiply(g, operands_at(index), false);
    }
  });
}

int64_t packed_size(const Gemm& g) { return round_up(g.n, kPanelWidth) * g.k; }

void pack(const Gemm& g, const float* b, float* packed) {
  const Product p = resolve(g, {.b = b}, false);
  for_ranges(p.n, p.n * p.k, kPanelWidth,
             [&](Range columns) HWY_ATTR { pack_panels(p, {0, p.k}, columns, packed + columns.begin * p.k); });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(multiply);
HWY_EXPORT(multiply_batch);
HWY_EXPORT(packed_size);
HWY_EXPORT(pack);

void gemm(const Gemm& product, const GemmOperands& operands) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, operands, false);
}

int64_t packed_b_size(const Gemm& product) { return HWY_DYNAMIC_DISPATCH(packed_size)(product); }

void pack_b(const Gemm& product, const float* b, float* packed) { HWY_DYNAMIC_DISPATCH(pack)(product, b, packed); }

void gemm_packed(const Gemm& product, const GemmOperands& operands) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, operands, true);
}

void gemm_batched(const Gemm& product, const GemmOperands& operands, const BatchAxis& outer, const BatchAxis& inner) {
  HWY_DYNAMIC_DISPATCH(multiply_batch)(product, operands, outer, inner);
}

}  // namespace backflow::kernels
#endif
