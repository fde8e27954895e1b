// Telling a weight that the loss did not use from one whose gradient is zero.
#pragma once

#include <backflow/gradient.h>

namespace backflow {

/// Has the net say, in a bool for each gradient, whether anything contributed to it. Returns the names of those blobs.
/// One is empty if the gradient is not as differentiate() left it, and so counts as always there.
std::vector<std::string> note_presence(Net& net, const std::vector<Gradient>& gradients);

/// Appends operators that make of the blob `value` a gradient like one from differentiate(), which is there only if the
/// bool `is_present` says so.
Gradient gradient_if(Net& net, const std::string& is_present, const std::string& value, const std::string& weight);

}  // namespace backflow
