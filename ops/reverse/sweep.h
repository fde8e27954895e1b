// Reverse mode, from graph to graph. The backward pass is appended, and each forward region gains a tape of what its
// reverse reads:
//
//   y = Loop(y0) { y * w }    =>    y, t = Loop(y0, NewTape()) { y * w, Push(t, y) }
//                                   dy0, _, dw = Loop(dy, t, Absent()) while NotEmpty(t) {
//                                     t, y = Pop(t);  dy * w, t, Sum(dw, dy * y) }
#pragma once

#include <vector>

#include "graph/graph.h"

namespace backflow {

/// What a new value is to the forward value `of`. It decides the name of its blob.
struct Role {
  enum Kind : uint8_t { kNone, kGradient, kPart, kCopy, kTape };
  Kind kind = kNone;
  int part = 0;
  Value of;
};
using Roles = std::vector<Role>;  ///< By value.

/// Returns the gradient of each source, or null where nothing contributes to it. All values given belong to the top
/// block. A loss whose seed is null is left out.
std::vector<Value> sweep_backward(Graph& graph, ValueList losses, ValueList seeds, ValueList sources, Roles& roles);

}  // namespace backflow
