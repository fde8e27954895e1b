#pragma once

#include "passes/types.h"

namespace backflow::onnx_export {

/// (x): x, which is known to have the `dims` that are not -1.
extern const Primitive kKnownSizes;

/// Types know a shape vector either whole or not at all, and with one free size that is not at all. This follows the
/// entries one by one. It folds what depends only on known entries, such as the If that PyTorch writes for a squeeze,
/// and marks the dimensions that they give to a result. Returns whether it learnt anything.
bool follow_known_sizes(Graph& graph, Types& types);

}  // namespace backflow::onnx_export
