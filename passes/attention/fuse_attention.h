#pragma once

#include "passes/types.h"

namespace backflow {

/// Puts one step in the place of softmax(q k^T) v, and one in the place of its gradient, so that no scores are stored.
void fuse_attention(Graph& graph, Types& types);
/// Does the same for rotary position embeddings.
void fuse_rotary(Graph& graph, Types& types);

}  // namespace backflow
