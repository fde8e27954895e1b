// The native kernel of every primitive that only puts elements in other places.
#pragma once

#include <cstring>
#include <vector>

#include "ops/reference.h"

namespace backflow::native {

/// A list of copies, each from a box of an input to a box of the same shape in an output. They run in their order.
class Moves {
 public:
  /// In the place of an input: what earlier moves wrote to the same output.
  static constexpr size_t kOwnOutput = SIZE_MAX;

  explicit Moves(DType dtype) : element_(size_of(dtype)) {}

  /// Output 0, which has this shape, starts as zeros.
  void clear_first(const Shape& output) { cleared_bytes_ = output.size() * element_; }
  void add(size_t input, const Strided& from, size_t output, const Strided& to);

  void operator()(const Operands& at) const;

 private:
  struct Axis {
    int64_t count = 1, from = 0, to = 0;  ///< The steps are in bytes.
  };
  struct Move {
    size_t input, output;
    int64_t from, to;
    int64_t run;  ///< So many bytes lie end to end on both sides.
    int64_t work;
    int rank = 0;
    std::array<Axis, Shape::kMaxRank> axes{};  ///< Innermost first, and merged wherever they can be.
  };

  template <class Bytes>
  static void copy(const Axis* axes, int axis, int64_t count, Bytes run, const char* from, char* to);

  size_t element_;
  size_t cleared_bytes_ = 0;
  std::vector<Move> moves_;
};

/// Output 0 is this part of input 0.
Kernel read_kernel(DType dtype, const Strided& part);

/// Calls `function(bytes)`. The size of an element, or of up to four floats, is a constant there, so that copying it
/// needs no call.
template <class Function>
void dispatch_bytes(int64_t bytes, Function function) {
  const auto among = [&]<int64_t... Sizes>(std::integer_sequence<int64_t, Sizes...>) {
    return ((bytes == Sizes && (function(std::integral_constant<int64_t, Sizes>()), true)) || ...);
  };
  if (!among(std::integer_sequence<int64_t, 8, 4, 1, 2, 12, 16, 24, 32>())) function(bytes);
}

}  // namespace backflow::native
