// A recurrent layer written out as a loop over plain primitives.
#pragma once

#include <vector>

#include "ops/recurrent.h"

namespace backflow::recurrent {

/// Given the inputs of a Recurrent, builds its outputs but the records. It does not check the lengths.
/// The loop's head passes its carries on as they are, and its body gives each a new value.
std::vector<Value> write_as_loop(const Form& form, ValueList inputs);

}  // namespace backflow::recurrent
