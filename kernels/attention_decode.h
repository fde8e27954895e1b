// Attention for a few queries against many keys, as in a step of generation.
#pragma once

#include "kernels/attention.h"

namespace backflow::kernels {

/// Whether decode() can do it, and the queries are too few to fill the lanes of a strip or pay for a copy of the keys.
bool is_decoding(const Attention& form);

/// As attention(), without dropout.
template <class T>
void decode(const Attention& form, const AttentionInputs<T>& inputs, T* y);

}  // namespace backflow::kernels
