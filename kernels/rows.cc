#include "kernels/rows.h"

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rows.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// How many rows ahead to ask the memory for. Enough to keep all of a core's line buffers busy.
constexpr int64_t kAhead = 16;

/// The hardware follows the rest of a long row by itself.
HWY_INLINE void prefetch_row(const float* row, int64_t width) {
  const int64_t reach = std::min(width, 8 * kLineFloats);
  for (int64_t j = 0; j < reach; j += kLineFloats) hwy::Prefetch(row + j);
  hwy::Prefetch(row + reach - 1);
}

/// The rows that a list of indices names, to be visited in order.
template <class T>
struct RowStream {
  T* table;
  int64_t width;
  Indices indices;

  [[nodiscard]] HWY_INLINE T* row(int64_t i) const { return table + indices[i] * width; }
  [[nodiscard]] HWY_INLINE T* row_and_prefetch(int64_t i) const {
    if (i + kAhead < indices.size()) prefetch_row(row(i + kAhead), width);
    return row(i);
  }
};

/// A row that misses the cache costs far more than its arithmetic.
int64_t work_of(int64_t rows, int64_t width) { return rows * (width + 64); }

void gather(int64_t width, const float* table, Indices indices, float* y) {
  if (width == 0) return;
  for_ranges(indices.size(), work_of(indices.size(), width), 1, [&](Range range) HWY_ATTR {
    const RowStream<const float> stream{table, width, indices};
    for (int64_t i = range.begin; i < range.end; ++i)
      copy_floats(stream.width, stream.row_and_prefetch(i), y + i * stream.width);
  });
}

void sum(int64_t width, const float* table, Indices indices, Indices lengths, float* y) {
  if (width == 0) return;
  for_ranges(lengths.size(), work_of(indices.size(), width), 1, [&](Range bags) HWY_ATTR {
    const RowStream<const float> stream{table, width, indices};
    int64_t next = 0;
    for (int64_t bag = 0; bag < bags.begin; ++bag) next += lengths[bag];
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
      float* total = y + bag * stream.width;
      fill_floats(stream.width, 0, total);
      for (const int64_t end = next + lengths[bag]; next < end; ++next) {
        map(
            stream.width, total, [](Vector a, Vector b) HWY_ATTR { return a + b; }, total,
            stream.row_and_prefetch(next));
      }
    }
  });
}

/// Without `lengths`, each index has a row of its own. Every row of the table belongs to one thread, which adds to it
/// in order, so the result does not depend on the threads.
void scatter(int64_t width, float scale, const float* rows, Indices indices, const Indices* lengths, float* table) {
  if (width == 0) return;
  const int64_t count = indices.size(), tasks = task_count(work_of(count, width), count);
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    thread_local Scratch<int64_t> scratch;
    int64_t* const targets = scratch.reserve(2 * count);
    int64_t* const sources = targets + count;
    int64_t mine = 0;
    for (int64_t source = 0, i = 0; i < count; ++source) {
      for (const int64_t end = i + (lengths != nullptr ? (*lengths)[source] : 1); i < end; ++i) {
        const uint32_t hash = static_cast<uint32_t>(indices[i] / kLineFloats) * 0x9E3779B9U;
        targets[mine] = indices[i];
        sources[mine] = source;
        mine += (int64_t{hash} * tasks >> 32) == task ? 1 : 0;
      }
    }
    const RowStream<float> stream{table, width, {targets, mine}};
    const Vector factor = splat(scale);
    for (int64_t i = 0; i < mine; ++i) {
      float* row = stream.row_and_prefetch(i);
      map(
          stream.width, row, [&](Vector old, Vector step) HWY_ATTR { return hn::MulAdd(factor, step, old); }, row,
          rows + sources[i] * stream.width);
    }
  });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(gather);
HWY_EXPORT(sum);
HWY_EXPORT(scatter);

void gather_rows(int64_t width, const float* table, Indices indices, float* y) {
  HWY_DYNAMIC_DISPATCH(gather)(width, table, indices, y);
}

void sum_bags(int64_t width, const float* table, Indices indices, Indices lengths, float* y) {
  HWY_DYNAMIC_DISPATCH(sum)(width, table, indices, lengths, y);
}

void scatter_add_rows(int64_t width, float scale, const float* rows, Indices indices, float* table) {
  HWY_DYNAMIC_DISPATCH(scatter)(width, scale, rows, indices, nullptr, table);
}

void scatter_add_bags(int64_t width, float scale, const float* rows, Indices indices, Indices lengths, float* table) {
  HWY_DYNAMIC_DISPATCH(scatter)(width, scale, rows, indices, &lengths, table);
}

}  // namespace backflow::kernels
#endif
