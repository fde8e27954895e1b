// A matrix product as blocks of outer products. A strip of A stays in the first-level cache while a block of B streams
// by from the second. C is thus written along its rows, and A needs no packing unless it is transposed. The next strip
// and the next block arrive during the arithmetic.
#if defined(BACKFLOW_KERNELS_GEMM_OUTER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_OUTER_INL_H
#undef BACKFLOW_KERNELS_GEMM_OUTER_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_OUTER_INL_H
#endif

#include <algorithm>
#include <utility>

#include "kernels/gemm_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// So many elements of a transposed A are kept, once they have been gathered.
template <class T>
constexpr int64_t kMostKept = 3 * 1024 * 1024 / sizeof(T);

/// With one panel of B, no strip of A is read twice. Rows of doubles are then fastest in long runs, which the processor
/// fetches by itself.
template <class T>
bool streams_a(const Product<T>& p) {
  return std::is_same_v<T, double> && p.n <= kPanelWidthOf<T> && p.a.depth_stride == 1;
}

/// A block of B where it lies. An empty one fetches nothing.
template <class T>
Lookahead lookahead_of(const Product<T>& p, Range depths, Range columns) {
  const T* b = p.b + depths.begin * p.b_depth_stride + columns.begin * p.b_column_stride;
  if (p.packed) {
    return {b, divide_up(columns.size(), kPanelWidthOf<T>), depths.size() * kPanelWidthOf<T>, p.k * kPanelWidthOf<T>,
            INT64_MAX};
  }
  if (p.b_column_stride == 1) return {b, depths.size(), columns.size(), p.b_depth_stride, INT64_MAX};
  return {b, columns.size(), depths.size(), p.b_column_stride, INT64_MAX};
}

/// Whether the strips of A are gathered for a block of that size.
template <class T>
bool gathers_a(const Product<T>& p, int64_t depth, int64_t columns) {
  return p.a.row_stride == 1 && depth * p.a.depth_stride > kFirstLevelSize<T> && columns > 2 * kPanelWidthOf<T> &&
         p.m >= kTileRows;
}

/// The gathered strips of a block of a transposed A, end to end, which later blocks of columns read again.
template <class T>
struct KeptStrips {
  T* data = nullptr;
  bool are_there = false;
};

/// Has the chores fetch what the epilogue reads and writes beside so much of C.
template <class T>
void fetch_for_epilogue(const Product<T>& part, int64_t turns, Chores<T>& chores) {
  chores.epilogue_operands = std::min(part.epilogue->fetched.size(), chores.for_epilogue.size());
  for (size_t i = 0; i < chores.epilogue_operands; ++i)
    chores.for_epilogue[i] = {static_cast<const T*>(part.epilogue->fetched[i]) + part.first, part.m, part.n,
                              part.to.ldc, turns};
}

/// All rows of one block of C, which starts at `to`. The last block of the depth finishes each strip that it has made.
template <class T>
void multiply_block(const Product<T>& p, Range depths, Range columns, Panels<T> b, const Destination<T>& to,
                    Lookahead next_block, KeptStrips<T> kept) {
  HWY_ALIGN T room[2][kBlockDepth * kTileRows];
  const int64_t depth = depths.size(), panels = divide_up(columns.size(), kPanelWidthOf<T>);
  const int64_t turns = panels * divide_up(depth, kTurnDepth);  // For each strip.
  const T* const a = p.a.data + depths.begin * p.a.depth_stride;
  const bool gathers = kept.data != nullptr || gathers_a(p, depth, columns.size());
  const bool fetches = p.a.depth_stride == 1 && p.m * p.k >= kDistantSize<T> / 2 && !streams_a(p);
  // Rows that lie a whole number of pages apart would fill the same few sets of the cache.
  const bool copies = fetches && panels > 4 && p.a.row_stride * sizeof(T) % 4096 == 0;
  const auto gathered = [&](int64_t strip) {
    return kept.data != nullptr ? kept.data + strip * depth * kTileRows : room[strip % 2];
  };
  // The last strip may be low, and is then gathered with rows of the one before.
  const auto first_gathered = [&](int64_t row) { return std::min(row, p.m - kTileRows); };
  if (gathers && !kept.are_there) Gathering<T>(a, depth, p.a.depth_stride, gathered(0), 1).copy_some();
  const bool finishes = depths.end == p.k && p.is_unfinished();
  Chores<T> chores;
  Chores<T>* const wanted = gathers || is_distant(p) ? &chores : nullptr;
  for (int64_t i = 0, height = 0, index = 0; i < p.m; i += height, ++index) {
    height = next_height(p.m - i, kTileRows);
    const int64_t next = i + height, rows_after = p.m - next;
    Strip<T> strip{a + i * p.a.row_stride, p.a.row_stride, p.a.depth_stride};
    if (gathers) strip = {gathered(index) + i - first_gathered(i), 1, kTileRows};
    if (copies) {
      for (int64_t row = 0; row < height; ++row)
        copy_floats(depth, strip.data + row * strip.row_stride, room[0] + row * kBlockDepth);
      strip = {room[0], kBlockDepth, 1};
    }
    if (rows_after > 0 && kept.are_there) {
      chores.next_strip = {gathered(index + 1), 1, depth * kTileRows, 0, turns};
    } else if (rows_after > 0 && gathers) {
      chores.gathering = {a + first_gathered(next), depth, p.a.depth_stride, gathered(index + 1), turns};
    } else if (rows_after > 0 && fetches) {
      chores.next_strip = {a + next * p.a.row_stride, std::min<int64_t>(kTileRows, rows_after), depth, p.a.row_stride,
                           turns};
    }
    // The next block comes as late as it can, since it takes room from this one.
    if (next_block.lines() > turns * (rows_after / kTileRows)) {
      chores.next_block = std::exchange(next_block, {});
      chores.next_block.spread_over(turns * divide_up(p.m - i, kTileRows));
    }
    if (finishes && p.epilogue != nullptr) fetch_for_epilogue(p.part({i, next}, columns), turns, chores);
    with_constant<kTileRows>(
        height, [&](auto rows) HWY_ATTR { outer_strip<rows>(strip, b, depth, to.at(i, 0), columns.size(), wanted); });
    if (finishes) finish(p.part({i, next}, columns));
  }
}

/// `in_place` reads B where it lies, which needs rows of whole vectors.
template <class T>
void multiply_blocks(const Product<T>& p, Range columns, int64_t depth_limit, bool in_place) {
  thread_local Scratch<T> for_panels, for_strips;
  const int64_t depth = even_block(p.k, depth_limit, kTurnDepth);
  const bool fetches = p.k * p.n >= kDistantSize<T> / 2;
  int64_t widest = kBlockSize<T> / depth;
  // Nothing hides the wait for the first block, which under few rows of A is a large part of the whole.
  if (fetches && (p.packed || p.b_column_stride != 1)) widest = std::min(widest, round_up(p.m, 2 * kPanelWidthOf<T>));
  const int64_t width = even_block(columns.size(), widest, kPanelWidthOf<T>), tall = round_up(p.m, kTileRows);
  const bool keeps = width < columns.size() && p.m * p.k <= kMostKept<T> && gathers_a(p, depth, width);
  T* const strips = keeps ? for_strips.reserve(tall * p.k) : nullptr;
  const auto columns_from = [&](int64_t j) {
    return Range{std::min(columns.end, j), std::min(columns.end, j + width)};
  };
  const auto depths_from = [&](int64_t d) { return Range{d, std::min(p.k, d + depth)}; };
  for (int64_t j = columns.begin; j < columns.end; j += width) {
    const Range block = columns_from(j);
    const Destination<T> to = p.to.at(0, j);
    const Subtotals<T> subtotals = depth < p.k ? subtotals_for<T>(p.m, width) : Subtotals<T>();
    for (int64_t d = 0; d < p.k; d += depth) {
      if (d > 0 || j > columns.begin) stop_if_cancelled();
      const Range depths = depths_from(d);
      const bool is_last = depths.end == p.k;
      Panels<T> b{p.b + d * p.b_depth_stride + j * p.b_column_stride, p.b_depth_stride,
                  kPanelWidthOf<T> * p.b_column_stride};
      if (!in_place) {
        T* panels = for_panels.reserve(depth * round_up(width, kPanelWidthOf<T>));
        pack_panels(p, depths, block, panels);
        b = {panels, kPanelWidthOf<T>, kPanelWidthOf<T> * depths.size()};
      }
      Lookahead next;
      // One or two rows wait only for memory, and the processor follows such long runs best by itself.
      if (fetches && p.m > 2)
        next = lookahead_of(p, depths_from(is_last ? 0 : depths.end), is_last ? columns_from(j + width) : block);
      multiply_block(p, depths, block, b, to.for_block(d == 0, is_last, subtotals), next,
                     keeps ? KeptStrips<T>{strips + tall * d, j > columns.begin} : KeptStrips<T>());
    }
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
