// Which inputs a plan must know by value for its shapes to be static. With `dims` among the inputs:
//
//   Reshape(x, Concat(Slice(Shape(x)), dims))    needs the value of dims, and only the shape of x
//   Gather(table, dims)                          needs neither
#pragma once

#include "passes/types.h"

namespace backflow {

/// The types of a graph. Of the values that `arguments` offer, it keeps there only float scalars, and those that a
/// type rule reads, directly or through arithmetic on what is known.
Types infer_with_needed_values(const Graph& graph, std::vector<Type>& arguments);

}  // namespace backflow
