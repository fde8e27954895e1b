// Rewrites that lower the peak memory of a run, or its passes over memory. They leave plans on small tensors as they
// are.
#pragma once

#include "passes/types.h"

namespace backflow {

/// Has a cross-entropy over many classes keep two numbers for each row, and write its gradient over the scores.
void fuse_losses(Graph& graph, Types& types);
/// Has each update scale its own gradient, so that clipping only reads them.
void clip_in_updates(Graph& graph, Types& types);
/// Computes cheap values again where they are read long after they were made. It keeps the types, and no merging of
/// common subexpressions may follow.
void redo_cheap_values(Graph& graph, Types& types);
/// Runs early what frees more memory than it takes, and late what only takes some. It keeps the types.
void order_steps(Graph& graph, const Types& types);

}  // namespace backflow
