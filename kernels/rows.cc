#include "kernels/rows.h"

#include <bit>

#include "kernels/both_floats.h"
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
template <class T>
HWY_INLINE void prefetch_row(const T* row, int64_t width) {
  const int64_t reach = std::min(width, 8 * kLineOf<T>);
  for (int64_t j = 0; j < reach; j += kLineOf<T>) hwy::Prefetch(row + j);
  hwy::Prefetch(row + reach - 1);
}

/// The rows that a list of indices names, to be visited in order.
template <class T>
struct RowStream {
  const T* table;
  int64_t width;
  Indices indices;

  [[nodiscard]] HWY_INLINE const T* row_and_prefetch(int64_t i) const {
    if (i + kAhead < indices.size()) prefetch_row(table + indices[i + kAhead] * width, width);
    return table + indices[i] * width;
  }
};

/// A row that misses the cache costs far more than its arithmetic.
int64_t work_of(int64_t rows, int64_t width) { return rows * (width + 64); }

template <class T>
void sum(int64_t width, const T* table, Indices indices, Indices lengths, T* y) {
  if (width == 0) return;
  for_ranges(lengths.size(), work_of(indices.size(), width), 1, [&](Range bags) HWY_ATTR {
    const RowStream<T> stream{table, width, indices};
    int64_t next = 0;
    for (int64_t bag = 0; bag < bags.begin; ++bag) next += lengths[bag];
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
      T* total = y + bag * stream.width;
      fill_floats(stream.width, 0, total);
      for (const int64_t end = next + lengths[bag]; next < end; ++next) {
        map(
            stream.width, total, [](VectorOf<T> a, VectorOf<T> b) HWY_ATTR { return a + b; }, total,
            stream.row_and_prefetch(next));
      }
    }
  });
}

/// Short runs add up in their own type and the runs in doubles, so that a long sum does not stall.
template <class T>
void add_up(int64_t width, std::span<const T* const> rows, T* total) {
  constexpr size_t kRun = 64;
  const auto add_run = [&](size_t first) HWY_ATTR {
    copy_floats(width, rows[first], total);
    for (size_t i = first + 1; i < std::min(first + kRun, rows.size()); ++i) {
      map(width, total, [](VectorOf<T> a, VectorOf<T> b) HWY_ATTR { return a + b; }, total, rows[i]);
    }
  };
  if (rows.size() <= kRun) return add_run(0);
  thread_local Scratch<double> scratch;
  double* const wide = scratch.reserve(width);
  std::fill_n(wide, width, 0.0);
  for (size_t first = 0; first < rows.size(); first += kRun) {
    add_run(first);
    for (int64_t j = 0; j < width; ++j) wide[j] += total[j];
  }
  for (int64_t j = 0; j < width; ++j) total[j] = static_cast<T>(wide[j]);
}

/// Sets next[i] to the next place that has the same target as place i, or to 0. Lists the places that are the first
/// with their target, and returns how many they are.
int64_t link_repeats(const int64_t* targets, int64_t count, int64_t* next, int64_t* firsts) {
  thread_local Scratch<int64_t> scratch;
  const int bits = std::bit_width(static_cast<uint64_t>(2 * count + 1));
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  int64_t* const latest = scratch.reserve(static_cast<int64_t>(mask) + 1);
  std::fill_n(latest, mask + 1, -1);
  int64_t distinct = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint64_t slot = static_cast<uint64_t>(targets[i]) * 0x9E3779B97F4A7C15U >> (64 - bits);
    while (latest[slot] >= 0 && targets[latest[slot]] != targets[i]) slot = (slot + 1) & mask;
    (latest[slot] >= 0 ? next[latest[slot]] : firsts[distinct++]) = i;
    latest[slot] = i;
    next[i] = 0;
  }
  return distinct;
}

/// Without `lengths`, each index has a row of its own. Every row of the table belongs to one thread, which adds up its
/// terms in order, so the result does not depend on the threads.
template <class T>
void scatter(int64_t width, T scale, const T* rows, Indices indices, const Indices* lengths, T* table) {
  if (width == 0) return;
  const int64_t count = indices.size(), tasks = task_count(work_of(count, width), count);
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    thread_local Scratch<int64_t> numbers;
    thread_local Scratch<const T*> pointers;
    thread_local Scratch<T> floats;
    int64_t* const targets = numbers.reserve(4 * count);
    int64_t* const sources = targets + count;
    int64_t* const next = sources + count;
    int64_t* const firsts = next + count;
    const T** const terms = pointers.reserve(count);
    T* const total = floats.reserve(width);
    int64_t mine = 0;
    for (int64_t source = 0, i = 0; i < count; ++source) {
      for (const int64_t end = i + (lengths != nullptr ? (*lengths)[source] : 1); i < end; ++i) {
        const uint32_t hash = static_cast<uint32_t>(indices[i] / kLineOf<T>) * 0x9E3779B9U;
        targets[mine] = indices[i];
        sources[mine] = source;
        mine += (int64_t{hash} * tasks >> 32) == task ? 1 : 0;
      }
    }
    const int64_t distinct = link_repeats(targets, mine, next, firsts);
    const VectorOf<T> factor = splat<T>(scale);
    for (int64_t i = 0; i < distinct; ++i) {
      if (i + kAhead < distinct) prefetch_row(table + targets[firsts[i + kAhead]] * width, width);
      const int64_t first = firsts[i];
      const T* step = rows + sources[first] * width;
      if (next[first] != 0) {
        size_t found = 0;
        terms[found++] = step;
        for (int64_t at = next[first]; at != 0; at = next[at]) terms[found++] = rows + sources[at] * width;
        add_up<T>(width, {terms, found}, total);
        step = total;
      }
      T* const row = table + targets[first] * width;
      map(
          width, row, [&](VectorOf<T> old, VectorOf<T> sum) HWY_ATTR { return hn::MulAdd(factor, sum, old); }, row,
          step);
    }
  });
}

BACKFLOW_FOR_BOTH_FLOATS(sum);
BACKFLOW_FOR_BOTH_FLOATS(add_up);
BACKFLOW_FOR_BOTH_FLOATS(scatter);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(sum);
BACKFLOW_EXPORT_BOTH_FLOATS(add_up);
BACKFLOW_EXPORT_BOTH_FLOATS(scatter);

template <class T>
void sum_bags(int64_t width, const T* table, Indices indices, Indices lengths, T* y) {
  BACKFLOW_DISPATCH(T, sum)(width, table, indices, lengths, y);
}

template <class T>
void add_up_rows(int64_t width, std::type_identity_t<std::span<const T* const>> rows, T* total) {
  BACKFLOW_DISPATCH(T, add_up)(width, rows, total);
}

template <class T>
void scatter_add_rows(int64_t width, double scale, const T* rows, Indices indices, T* table) {
  BACKFLOW_DISPATCH(T, scatter)(width, T(scale), rows, indices, nullptr, table);
}

template <class T>
void scatter_add_bags(int64_t width, double scale, const T* rows, Indices indices, Indices lengths, T* table) {
  BACKFLOW_DISPATCH(T, scatter)(width, T(scale), rows, indices, &lengths, table);
}

BACKFLOW_INSTANTIATE(sum_bags);
BACKFLOW_INSTANTIATE(add_up_rows);
BACKFLOW_INSTANTIATE(scatter_add_rows);
BACKFLOW_INSTANTIATE(scatter_add_bags);

}  // namespace backflow::kernels
#endif
