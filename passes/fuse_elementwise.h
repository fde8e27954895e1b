#pragma once

#include "graph/primitive.h"
#include "kernels/elementwise.h"

namespace backflow {

/// What does a node's work in an elementwise program, given the types of input 0 and the output. Empty if nothing can.
kernels::VectorFunction tile_function(const Node& node, DType from, DType to);

}  // namespace backflow
