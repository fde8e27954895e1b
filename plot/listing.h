// A net as text for people.
#pragma once

#include "plot/outline.h"

namespace backflow {

using TextRows = std::vector<std::vector<std::string>>;

/// The inputs that are not among `parameters`, the rows that describe those, the outputs, and the nest of operators.
std::string to_listing(const Net& net, const Outline& outline, const TensorMap& parameters, const TextRows& rows);

}  // namespace backflow
