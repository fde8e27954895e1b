// Native kernels that read or write where a tensor of integers says.
#pragma once

#include "ops/reference.h"

namespace backflow {

/// An index in [0, length), from one that with `wrap` may count from the end.
inline int64_t checked_index(int64_t index, int64_t length, bool wrap) {
  if (index >= length || index < (wrap ? -length : 0))
    fail("the index {} is out of range for {} entries", index, length);
  return index < 0 ? index + length : index;
}

/// A table of float32 with more elements than this, and than what is added to it, is not held a second time in doubles.
inline constexpr int64_t kLargeTable = int64_t{1} << 20;

namespace native {

/// An input of a kernel, of any integer type, that holds indices into `length` entries.
struct Places {
  Places(const Inference& node, size_t place, int64_t entries, bool wraps)
      : input(place), dtype(node.dtype(place)), size(node.shape(place).size()), length(entries), wrap(wraps) {}

  /// Each after checked_index(). They last until this thread's next call.
  const int64_t* checked(const Operands& at) const;

  size_t input;
  DType dtype;
  int64_t size, length;
  bool wrap;
};

/// Joins a table [outer, length, inner] with values [outer, count, inner], none of them empty. There is an index for
/// each of `count` slices or, `by_elements`, for each value.
struct Lookup {
  DType dtype;
  Around table;
  int64_t count;
  Places places;
  bool by_elements;
};

/// Input 0 is the table.
Kernel gather_kernel(const Lookup& lookup);
/// Input 0 is the values. Long sums of float32 are as exact as the reference makes them.
Kernel scatter_add_kernel(const Lookup& lookup);

enum class Fold : uint8_t { kLast, kLargest, kSmallest, kSum };

/// Folds each of `width` elements into its counterpart in `target`. The two do not overlap.
using RowFold = void (*)(int64_t width, const void* row, void* target);
RowFold row_fold(DType dtype, Fold fold);

}  // namespace native
}  // namespace backflow
