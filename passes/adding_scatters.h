// Scatters that add to a running total, in its own memory. Only passes make these primitives.
#pragma once

#include "graph/primitive.h"

namespace backflow {

/// For a primitive that puts its first input among zeros: the one that does Sum(total, scatter(operands...)) on
/// (total, operands...), with the same arguments. For any other, null.
const Primitive* adding_form(const Primitive& scatter);
/// Whether it is one of those.
bool is_adding_scatter(const Primitive& primitive);

}  // namespace backflow
