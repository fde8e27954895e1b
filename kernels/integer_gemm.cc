// Both operands are widened to 16 bits, and multiplied in pairs. The instructions that multiply bytes would saturate.
#include "kernels/integer_gemm.h"

#include <cstring>

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/integer_gemm.cc"
#include <hwy/foreach_target.h>

#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

using Sums = Tag<int32_t>;
using Pairs = Tag<int16_t>;

// A panel has a row for each two rows of B, in which their elements alternate.
constexpr int kIntegerRows = kIsEmulated ? 2 : 5, kIntegerVectors = 2;
constexpr int64_t kIntegerPanel = kIntegerVectors * kLanesOf<int32_t>;
// Unsigned bytes of B are stored as signed ones, less this.
constexpr int32_t kMiddle = 128;

int64_t size_of_packed_bytes(const IntegerGemm& g) { return round_up(g.n, kIntegerPanel) * round_up(g.k, 2); }

void pack_byte_panels(const IntegerGemm& g, const void* b, int8_t* packed) {
  const int64_t depth = round_up(g.k, 2);
  const uint8_t flip = g.b_is_signed ? 0 : kMiddle;
  for_ranges(g.n, g.n * g.k, kIntegerPanel, [&](Range columns) HWY_ATTR {
    for (int64_t left = columns.begin; left < columns.end; left += kIntegerPanel) {
      int8_t* panel = packed + left * depth;
      const int64_t width = std::min(kIntegerPanel, g.n - left);
      if (width < kIntegerPanel || depth > g.k) std::fill_n(panel, depth * kIntegerPanel, 0);
      for (int64_t p = 0; p < g.k; ++p) {
        const uint8_t* from = static_cast<const uint8_t*>(b) + p * g.n + left;
        int8_t* to = panel + p / 2 * 2 * kIntegerPanel + p % 2;
        for (int64_t j = 0; j < width; ++j) to[2 * j] = static_cast<int8_t>(from[j] ^ flip);
      }
    }
  });
}

// Gives the sum of the row that it writes.
template <class Byte>
int32_t widen_row(const Byte* from, int64_t count, int32_t zero_point, int16_t* to) {
  const hn::Rebind<Byte, Pairs> bytes;
  const auto shift = hn::Set(Pairs(), static_cast<int16_t>(zero_point)), ones = hn::Set(Pairs(), 1);
  auto sums = hn::Zero(Sums()), more = sums;
  int64_t p = 0;
  for (; p + kLanesOf<int16_t> <= count; p += kLanesOf<int16_t>) {
    const auto steps = hn::PromoteTo(Pairs(), hn::LoadU(bytes, from + p)) - shift;
    hn::StoreU(steps, Pairs(), to + p);
    sums = hn::ReorderWidenMulAccumulate(Sums(), steps, ones, sums, more);
  }
  int64_t total = sum_lanes(hn::RearrangeToOddPlusEven(sums, more));
  for (; p < count; ++p) total += to[p] = static_cast<int16_t>(from[p] - zero_point);
  if (count % 2 != 0) to[count] = 0;
  return static_cast<int32_t>(total);
}

struct IntegerTile {
  const int16_t* a;
  const int32_t* row_sums;
  const int8_t* b;
  const int32_t* b_zeros;  // a whole panel's
  int32_t* c;
  int64_t depth, ldc, columns;
};

template <int kRows>
BACKFLOW_KERNEL void multiply_integer_tile(const IntegerTile& tile) {
  using Sum = hn::Vec<Sums>;
  const hn::Rebind<int8_t, Pairs> bytes;
  Sum sums[kRows][kIntegerVectors], more[kRows][kIntegerVectors];
  for_cells(sums, [&](Sum& sum, int i, int j) HWY_ATTR { sum = more[i][j] = hn::Zero(Sums()); });
  for (int64_t p = 0; p < tile.depth; p += 2) {
    hn::Vec<Pairs> row[kIntegerVectors];
    BACKFLOW_UNROLL
    for (int j = 0; j < kIntegerVectors; ++j)
      row[j] = hn::PromoteTo(Pairs(), hn::LoadU(bytes, tile.b + p * kIntegerPanel + j * kLanesOf<int16_t>));
    BACKFLOW_UNROLL
    for (int i = 0; i < kRows; ++i) {
      int32_t pair = 0;
      std::memcpy(&pair, tile.a + i * tile.depth + p, sizeof(pair));
      const auto factors = hn::BitCast(Pairs(), hn::Set(Sums(), pair));
      BACKFLOW_UNROLL
      for (int j = 0; j < kIntegerVectors; ++j)
        sums[i][j] = hn::ReorderWidenMulAccumulate(Sums(), factors, row[j], sums[i][j], more[i][j]);
    }
  }
  uint32_t spilled[kRows][kIntegerPanel];
  for_cells(sums, [&](Sum& sum, int i, int j) HWY_ATTR {
    store<uint32_t>(hn::BitCast(Tag<uint32_t>(), hn::RearrangeToOddPlusEven(sum, more[i][j])),
                    &spilled[i][j * kLanesOf<int32_t>]);
  });
  for (int i = 0; i < kRows; ++i) {
    const auto row_sum = static_cast<uint32_t>(tile.row_sums[i]);
    for (int64_t j = 0; j < kIntegerPanel; ++j) spilled[i][j] -= row_sum * static_cast<uint32_t>(tile.b_zeros[j]);
    if (tile.columns == kIntegerPanel) {
      std::memcpy(tile.c + i * tile.ldc, spilled[i], sizeof(spilled[i]));
    } else {
      std::copy_n(spilled[i], tile.columns, tile.c + i * tile.ldc);
    }
  }
}

// A band of A stays in the second-level cache, and each panel in the first.
void multiply_integer_band(const IntegerGemm& g, const IntegerOperands& at, Range rows, Range columns) {
  thread_local Scratch<int16_t> wide;
  thread_local Scratch<int32_t> totals;
  const int64_t depth = round_up(g.k, 2);
  int16_t* a = wide.reserve(rows.size() * depth + 1);
  int32_t* row_sums = totals.reserve(rows.size());
  for (int64_t i = 0; i < rows.size(); ++i) {
    const int64_t row = rows.begin + i;
    const int32_t zero_point = at.a_zeros[g.one_zero_for_a ? 0 : row];
    row_sums[i] = g.a_is_signed
                      ? widen_row(static_cast<const int8_t*>(at.a) + row * g.k, g.k, zero_point, a + i * depth)
                      : widen_row(static_cast<const uint8_t*>(at.a) + row * g.k, g.k, zero_point, a + i * depth);
  }
  for (int64_t left = columns.begin; left < columns.end; left += kIntegerPanel) {
    const int64_t width = std::min(kIntegerPanel, columns.end - left);
    int32_t b_zeros[kIntegerPanel] = {};
    for (int64_t j = 0; j < width; ++j)
      b_zeros[j] = at.b_zeros[g.one_zero_for_b ? 0 : left + j] - (g.b_is_signed ? 0 : kMiddle);
    for (int64_t i = 0, height = 0; i < rows.size(); i += height) {
      height = next_height(rows.size() - i, kIntegerRows);
      const IntegerTile tile{
          a + i * depth, row_sums + i, at.packed_b + left * depth, b_zeros, at.c + (rows.begin + i) * g.n + left, depth,
          g.n,           width};
      with_constant<kIntegerRows>(height, [&](auto count) HWY_ATTR { multiply_integer_tile<count>(tile); });
    }
  }
}

void multiply_integers(const IntegerGemm& g, const IntegerOperands& at) {
  if (g.m == 0 || g.n == 0) return;
  constexpr int64_t kBandSize = 96 * 1024;
  const int64_t band = even_block(g.m, std::max<int64_t>(kIntegerRows, kBandSize / (g.k + 1)));
  const int64_t work = (g.m + 4) * g.n * (g.k + 4) / kLanesOf<int16_t>;
  const auto multiply_part = [&](Range rows, Range columns) HWY_ATTR {
    for (int64_t top = rows.begin; top < rows.end; top += band) {
      stop_if_cancelled();
      multiply_integer_band(g, at, {top, std::min(rows.end, top + band)}, columns);
    }
  };
  if (g.m > g.n) return for_ranges(g.m, work, 1, [&](Range rows) HWY_ATTR { multiply_part(rows, {0, g.n}); });
  for_ranges(g.n, work, kIntegerPanel, [&](Range columns) HWY_ATTR { multiply_part({0, g.m}, columns); });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(size_of_packed_bytes);
HWY_EXPORT(pack_byte_panels);
HWY_EXPORT(multiply_integers);

int64_t packed_bytes_size(const IntegerGemm& product) { return HWY_DYNAMIC_DISPATCH(size_of_packed_bytes)(product); }

void pack_bytes(const IntegerGemm& product, const void* b, int8_t* packed) {
  HWY_DYNAMIC_DISPATCH(pack_byte_panels)(product, b, packed);
}

void integer_gemm(const IntegerGemm& product, const IntegerOperands& operands) {
  HWY_DYNAMIC_DISPATCH(multiply_integers)(product, operands);
}

}  // namespace backflow::kernels
#endif
