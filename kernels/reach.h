// Which inputs a window covers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/window.h"
#include "kernels/work.h"

namespace backflow::kernels {

/// The taps of one window, along one axis, that lie in the input.
struct Reach {
  int64_t first, count;
  int64_t skipped;       ///< The taps before the first.
  int64_t padded_count;  ///< With the taps in the padding.
};

/// From a window's first tap to its last.
constexpr int64_t span_of(const WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

/// Whether each input lies in just one window.
inline bool tiles_input(const WindowAxis& axis) {
  return axis.kernel == axis.stride && axis.dilation == 1 && axis.pad_begin == 0 &&
         axis.output * axis.kernel == axis.input;
}

/// How many taps lie before `limit`, if the first is at `start`.
inline int64_t taps_before(const WindowAxis& axis, int64_t start, int64_t limit) {
  if (limit <= start) return 0;
  return limit - start >= span_of(axis) ? axis.kernel : divide_up(limit - start, axis.dilation);
}

inline Reach reach_of(const WindowAxis& axis, int64_t output) {
  const int64_t start = output * axis.stride - axis.pad_begin, skipped = taps_before(axis, start, 0);
  return {start + skipped * axis.dilation, taps_before(axis, start, axis.input) - skipped, skipped,
          taps_before(axis, start, axis.input + axis.pad_end)};
}

}  // namespace backflow::kernels
