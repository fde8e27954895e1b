// Gradients for lowerings and gradient rules that have no formula of their own.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/regions.h"

namespace backflow {

/// The outputs of a function, and the gradient of each, which may be null.
struct SeededOutputs {
  std::vector<Value> outputs;
  std::vector<Value> seeds;
};

/// Appends what `function` builds from the inputs, and its backward pass. Returns the gradient of each input whose
/// place is in `wanted`, or null where there is none. `function` works in a graph of its own, on stand-ins for the
/// inputs, so one value may be several of them, and the cost does not depend on what is around.
std::vector<Value> pull_back(ValueList inputs, std::span<const int64_t> wanted,
                             const std::function<SeededOutputs(ValueList)>& function);

/// A gradient rule for a node that computes what `function` builds from its inputs.
void differentiate_as(Backward& back, const RegionBuilder& function);

/// Applies a rule that a user wrote: from the node's inputs, its outputs and their gradients to the gradient of each
/// input, or null. It need not be linear, so it runs only if some output has a gradient, and gets zeros for the others.
void apply_opaque_rule(Backward& back, const RegionBuilder& rule);

}  // namespace backflow
