#pragma once

#include <array>
#include <optional>
#include <span>

#include "kernels/gemm.h"

namespace backflow::kernels {

/// gemm_batched() takes two batch axes, so neighbours along which all operands step evenly become one. Takes the
/// outermost first, and gives the inner one first; or nothing if two are too few.
inline std::optional<std::array<BatchAxis, 2>> merge_batch_axes(std::span<const BatchAxis> batch) {
  std::array<BatchAxis, 2> axes{};
  size_t used = 0;
  for (size_t axis = batch.size(); axis-- > 0;) {
    const BatchAxis& next = batch[axis];
    if (next.count == 1) continue;
    BatchAxis& last = axes[used == 2 ? 1 : 0];
    if (used > 0 && next.a == last.a * last.count && next.b == last.b * last.count && next.c == last.c * last.count) {
      last.count *= next.count;
    } else if (used == axes.size()) {
      return {};
    } else {
      axes[used++] = next;
    }
  }
  return axes;
}

}  // namespace backflow::kernels
