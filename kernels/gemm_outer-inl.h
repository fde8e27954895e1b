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

/// Turns for the packing of each row of B: about the time that memory takes to deliver one.
constexpr int64_t kTurnsForRow = 3;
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

/// Whether each strip of C is finished as soon as it is made. A C that stays in the cache is best finished in one go.
template <class T>
bool finishes_strips(const Product<T>& p) {
  return p.m * p.n >= kDistantSize<T> && p.m > 1 && p.is_unfinished();
}

/// Has the chores fetch what the epilogue reads and writes beside so much of C.
template <class T>
void fetch_for_epilogue(const Product<T>& part, int64_t turns, Chores<T>& chores) {
  chores.epilogue_operands = std::min(part.epilogue->fetched.size(), chores.for_epilogue.size());
  for (size_t i = 0; i < chores.epilogue_operands; ++i)
    chores.for_epilogue[i] = {static_cast<const T*>(part.epilogue->fetched[i]) + part.first, part.m, part.n,
                              part.to.ldc, turns};
}

/// All rows of one block of C, which starts at `to`.
template <class T>
void multiply_block(const Product<T>& p, Range depths, Range columns, Panels<T> b, const Destination<T>& to,
                    Lookahead next_block, Packing<T> packing, KeptStrips<T> kept) {
  HWY_ALIGN T room[2][kBlockDepth * kTileRows];
  const int64_t depth = depths.size(), panels = divide_up(columns.size(), kPanelWidthOf<T>);
  const int64_t turns = panels * divide_up(depth, kTurnDepth);  // For each strip.
  const T* const a = p.a.data + depths.begin * p.a.depth_stride;
  const bool gathers = kept.data != nullptr || gathers_a(p, depth, columns.size());
  const bool fetches = p.a.depth_stride == 1 && p.m * p.k >= kDistantSize<T> && !streams_a(p);
  // Rows that lie a whole number of pages apart would fill the same few sets of the cache.
  const bool copies = fetches && panels > 4 && p.a.row_stride * sizeof(T) % 4096 == 0;
  const auto gathered = [&](int64_t strip) {
    return kept.data != nullptr ? kept.data + strip * depth * kTileRows : room[strip % 2];
  };
  // The last strip may be low, and is then gathered with rows of the one before.
  const auto first_gathered = [&](int64_t row) { return std::min(row, p.m - kTileRows); };
  if (gathers && !kept.are_there) Gathering<T>(a, depth, p.a.depth_stride, gathered(0), 1).copy_some();
  const bool finishes = depths.end == p.k && finishes_strips(p);
  Chores<T> chores;
  chores.fetches_c = p.m * p.n >= kDistantSize<T> && depth > kTurnDepth;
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
    if (kTurnsForRow * packing.rows() > turns * (rows_after / kTileRows)) {
      chores.packing = std::exchange(packing, {});
      chores.packing.spread_over(turns * divide_up(p.m - i, kTileRows));
    }
    if (finishes && p.epilogue != nullptr) fetch_for_epilogue(p.part({i, next}, columns), turns, chores);
    with_constant<kTileRows>(
        height, [&](auto rows) HWY_ATTR { outer_strip<rows>(strip, b, depth, to.at(i, 0), columns.size(), &chores); });
    if (finishes) finish(p.part({i, next}, columns));
  }
  while (chores.packing.rows() > 0) chores.packing.copy_some();
}

/// Whether a product has nothing to fetch, gather or finish between its tiles.
template <class T>
bool has_no_chores(const Product<T>& p) {
  return !p.is_b_distant && p.m * std::max(p.k, p.n) < kDistantSize<T> && !gathers_a(p, p.k, p.n);
}

template <class T>
void multiply_near_block(const Product<T>& p, Range depths, Range columns, Panels<T> b, const Destination<T>& to) {
  Strip<T> strip = p.a;
  strip.data += depths.begin * p.a.depth_stride;
  for (int64_t i = 0, height = 0; i < p.m; i += height, strip.data += height * strip.row_stride) {
    height = next_height(p.m - i, kTileRows);
    with_constant<kTileRows>(height, [&](auto rows) HWY_ATTR {
      outer_strip<rows, T>(strip, b, depths.size(), to.at(i, 0), columns.size(), nullptr);
    });
  }
}

template <class T>
int64_t block_width(const Product<T>& p, int64_t depth, int64_t columns) {
  if (!p.is_b_distant && depth * columns <= kBlockSize<T>) return columns;
  int64_t widest = kBlockSize<T> / depth;
  // Nothing hides the wait for the first block, which under few rows of A is a large part of the whole.
  if (p.is_b_distant && (p.packed || p.b_column_stride != 1))
    widest = std::min(widest, round_up(p.m, 2 * kPanelWidthOf<T>));
  return even_block(columns, widest, kPanelWidthOf<T>);
}

/// `in_place` reads B where it lies, which needs rows of whole vectors.
template <class T>
void multiply_blocks(const Product<T>& p, Range columns, int64_t depth_limit, bool in_place) {
  thread_local Scratch<T> for_panels, for_strips;
  const int64_t depth = even_block(p.k, depth_limit, kTurnDepth), width = block_width(p, depth, columns.size());
  const int64_t tall = round_up(p.m, kTileRows), block_size = depth * round_up(width, kPanelWidthOf<T>);
  const bool keeps = width < columns.size() && p.m * p.k <= kMostKept<T> && gathers_a(p, depth, width);
  // A transposition would need the registers that hold the sums.
  const bool packs_ahead = !in_place && p.is_b_distant && p.b_column_stride == 1;
  T* const strips = keeps ? for_strips.reserve(tall * p.k) : nullptr;
  T* panels = in_place ? nullptr : for_panels.reserve(packs_ahead ? 2 * block_size : block_size);
  T* next_panels = packs_ahead ? panels + block_size : nullptr;
  bool is_packed = false;
  const auto columns_from = [&](int64_t j) {
    return Range{std::min(columns.end, j), std::min(columns.end, j + width)};
  };
  const auto depths_from = [&](int64_t d) { return Range{d, std::min(p.k, d + depth)}; };
  const auto corner = [&](Range depths, Range block) {
    return p.b + depths.begin * p.b_depth_stride + block.begin * p.b_column_stride;
  };
  for (int64_t j = columns.begin; j < columns.end; j += width) {
    const Range block = columns_from(j);
    const Subtotals<T> subtotals = depth < p.k ? subtotals_for<T>(p.m, width) : Subtotals<T>();
    for (int64_t d = 0; d < p.k; d += depth) {
      if (d > 0 || j > columns.begin) stop_if_cancelled();
      const Range depths = depths_from(d);
      const bool is_last = depths.end == p.k;
      const Destination<T> to = p.to.at(0, j).for_block(d == 0, is_last, subtotals);
      Panels<T> b{corner(depths, block), p.b_depth_stride, kPanelWidthOf<T> * p.b_column_stride};
      if (!in_place) {
        is_packed ? std::swap(panels, next_panels) : pack_panels(p, depths, block, panels);
        b = {panels, kPanelWidthOf<T>, kPanelWidthOf<T> * depths.size()};
      }
      if (has_no_chores(p)) {
        multiply_near_block(p, depths, block, b, to);
        continue;
      }
      const Range next_depths = depths_from(is_last ? 0 : depths.end),
                  next_block = is_last ? columns_from(j + width) : block;
      is_packed = packs_ahead && next_block.size() > 0 && next_block.size() % kPanelWidthOf<T> == 0;
      Lookahead ahead;
      Packing<T> packing;
      if (is_packed) {
        packing = {corner(next_depths, next_block), next_depths.size(), next_block.size() / kPanelWidthOf<T>,
                   p.b_depth_stride, next_panels};
      } else if (p.is_b_distant && p.m > 2) {  // Fewer rows wait only for memory, which streams best if left alone.
        ahead = lookahead_of(p, next_depths, next_block);
      }
      multiply_block(p, depths, block, b, to, ahead, packing,
                     keeps ? KeptStrips<T>{strips + tall * d, j > columns.begin} : KeptStrips<T>());
    }
  }
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
