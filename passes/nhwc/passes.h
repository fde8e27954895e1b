// Rewrites of convolutional nets. They leave the types out of date.
#pragma once

#include "passes/types.h"

namespace backflow {

/// Has convolutions and pools do the work that follows them.
void fuse_convolutions(Graph& graph, Types& types);

}  // namespace backflow
