// Chooses where a fused step reads its operands and writes its results, and describes that to the kernel.
#pragma once

#include <array>
#include <optional>

#include "kernels/attention.h"
#include "passes/attention/pattern.h"

namespace backflow::attention {

struct Placement {
  kernels::Attention form;
  /// For each part, the tensor that is read, or the one whose place a result takes. Results may share one.
  std::array<Value, kernels::Attention::kParts> tensors{};
};

/// `terms` is the shape of all masks together, if there are any.
std::optional<Placement> place_forward(const Types& types, const Readers& readers, const Pattern& pattern,
                                       const std::optional<Shape>& terms);
std::optional<Placement> place_gradient(const Types& types, const Readers& readers, const Pattern& pattern,
                                        const std::optional<Shape>& terms);

}  // namespace backflow::attention
