#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace backflow {

/// Appends copies of the nodes to a block of any graph. `copies` says, by id, what stands for each value that they read
/// from outside, and gains the values that they define.
void copy_nodes(std::span<Node* const> nodes, Block& to, std::vector<Value>& copies);

}  // namespace backflow
