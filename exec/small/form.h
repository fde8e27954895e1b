// How the small tier holds a value.
#pragma once

#include "passes/fused.h"
#include "scalar/machine_code.h"

namespace backflow::small {

/// A tensor of more elements is an array: it lies in memory, and kernels work on it. Bytecode is worth it for fewer.
inline int64_t most_unrolled() {
  static const int64_t count = scalar::has_back_end() ? kMostUnrolled : 12;
  return count;
}
/// Arrays are copied onto tapes and from trip to trip. Beyond this size, counted buffers cost less.
inline constexpr int64_t kLargestArrayBytes = 4096;

/// What a value is at run time.
enum State : uint8_t { kIsAbsent, kIsThere, kIsUnset };

/// A flat tape is the address of its newest record, or one of these two ends.
inline constexpr int64_t kAbsentEnd = 0;
inline constexpr int64_t kEmptyEnd = 4095;

/// The block that holds this region's node, or null at the top.
inline const Block* enclosing(const Block* block) {
  return block->owner == nullptr ? nullptr : block->owner->output()->block;
}

struct Form {
  /// Of a static tensor, of a flat tape, which is one int64, or of what is never there, which has no elements.
  static Form of(const Type& type) {
    if (type.kind == Type::Kind::kTape) return {DType::kInt64, 1};
    return {type.dtype, type.is_tensor() ? type.shape.size() : 0};
  }

  int64_t stride() const { return static_cast<int64_t>(size_of(dtype)); }
  int64_t bytes() const { return size * stride(); }
  bool is_array() const { return size > most_unrolled(); }
  bool is_large() const { return size > kLargestArrayBytes / stride(); }

  DType dtype;
  int64_t size;
};

}  // namespace backflow::small
