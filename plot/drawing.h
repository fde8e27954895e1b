// Pictures of nets, in Graphviz's language.
#pragma once

#include "plot/outline.h"

namespace backflow {

/// A graph for each page. Subnets and scopes are nested boxes. A backward pass is folded, and has another colour.
std::vector<std::string> to_dot(const Net& net, const Outline& outline, const TensorMap& parameters);

}  // namespace backflow
