#pragma once

#include <span>
#include <string>

namespace backflow {

/// Runs Graphviz's `dot` on each graph, and puts the pictures side by side.
std::string dot_to_svg(std::span<const std::string> graphs);

}  // namespace backflow
