#pragma once

#include <backflow/workspace.h>

#include <functional>
#include <span>

#include "graph/graph.h"

namespace backflow {

/// What the gradient checker changes about a run.
struct InterpreterHooks {
  bool all_float64 = false;  ///< Operators that would give float32 give float64, unrounded.
  /// Is given the blobs that the operator reads, the random state included.
  std::function<void(const Operator&, const TensorMap&)> before_operator;
  /// Comes before after_node. A primitive that takes other blobs than tensors may have moved from its inputs.
  std::function<void(const Node&, std::span<const Blob> inputs, std::span<Blob> outputs)> amend;
  std::function<void(const Node&, std::span<Blob> outputs)> after_node;
};

/// As run(), for a net that is known to be valid.
void interpret(const Net& net, Workspace& workspace, const InterpreterHooks& hooks = {});

}  // namespace backflow
