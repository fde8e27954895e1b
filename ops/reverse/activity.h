#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace backflow {

/// For each value, whether it lies on a differentiable path from one of `sources` to one of `losses`.
/// It is reachability, not a fixed point for each loop, so the time is linear at any depth.
std::vector<uint8_t> find_active(const Graph& graph, ValueList sources, ValueList losses);

}  // namespace backflow
