// The builder's disambiguation: the way back from SSA to names.
#pragma once

#include <string>
#include <vector>

#include "controlflow/lift.h"
#include "gradient/sweep.h"

namespace backflow {

/// `GRADIENT_autosplit_PART`
std::string autosplit_name(std::string_view gradient, int part);

/// Appends the backward pass to `net`, which `lifted` was made from, and has the forward operators keep what it reads.
/// Names are settled from the outside in, so each reaches its writers and readers at every depth in one walk, and none
/// is a name that the net already has. Returns the blob of each result. Afterwards `lifted` is of no more use.
std::vector<std::string> append_backward(Net& net, Lifted& lifted, const BackwardPass& pass);

}  // namespace backflow
