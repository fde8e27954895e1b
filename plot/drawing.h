// Pictures of nets, through Graphviz.
#pragma once

#include "plot/outline.h"

namespace backflow {

/// Subnets and scopes are nested boxes, and backward operators have another colour.
std::string to_dot(const Net& net, const Outline& outline, const TensorMap& parameters);

/// Runs Graphviz's `dot`.
std::string dot_to_svg(const std::string& dot);

}  // namespace backflow
