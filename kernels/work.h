// Dividing work among threads, and memory to do it in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>

#include "runtime/bounds.h"
#include "runtime/parallel.h"

namespace backflow::kernels {

/// How many elements fill a cache line.
template <class T>
constexpr int64_t kLineOf = 64 / sizeof(T);
constexpr int64_t kLineFloats = kLineOf<float>;

/// The least work that pays for a thread, in additions of floats that come from the cache.
constexpr int64_t kTaskWork = 32768;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/// The size of the fewest equal blocks of at most about `limit` that cover `size`, as a multiple of `step`.
constexpr int64_t even_block(int64_t size, int64_t limit, int64_t step = 1) {
  return size <= limit ? size : round_up(divide_up(size, divide_up(size, limit)), step);
}

struct Range {
  int64_t begin = 0, end = 0;
  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// One of `parts` near-equal pieces of [0, size), cut at multiples of `step`.
constexpr Range piece(int64_t size, int64_t parts, int64_t part, int64_t step = 1) {
  const int64_t steps = divide_up(size, step);
  return {std::min(size, steps * part / parts * step), std::min(size, steps * (part + 1) / parts * step)};
}

/// How many threads `work` deserves, if it has `items` indivisible parts.
inline int64_t task_count(int64_t work, int64_t items) {
  if (work < 2 * kTaskWork || items < 2) return 1;
  return std::min({work / kTaskWork, items, int64_t{thread_count()}});
}

/// Whether so many equal items keep all threads busy. If not, the threads are better used inside each item.
inline bool is_even_split(int64_t items) { return items % thread_count() == 0 || items > 4 * thread_count(); }

/// Calls `body(range)` on pieces of [0, size) that are not empty, on as many threads as `work` deserves.
template <class Body>
void for_ranges(int64_t size, int64_t work, int64_t step, const Body& body) {
  if (size == 0) return;
  const int64_t tasks = task_count(work, divide_up(size, step));
  if (tasks == 1) return body(Range{0, size});
  parallel_for(tasks, [&](int64_t task) { body(piece(size, tasks, task, step)); });
}

/// Aligned memory that only grows. Declare it thread_local.
template <class T>
class Scratch {
 public:
  /// Room for `count` elements. What it held before may be lost.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(static_cast<void*>(data), kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace backflow::kernels
