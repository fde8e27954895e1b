// A Do gives its net other names for some blobs, and keeps the rest to itself. With `a` bound to `x`, and `r` to `y`:
//
//   Do(scope) { t = Exp(a);  r = Sin(t) }    =>   scope/t = Exp(x);  y = Sin(scope/t)
#pragma once

#include <backflow/net.h>

namespace backflow {

/// A backward Do that Caffe2 wrote. It pops workspaces at run time, so only the interpreter can follow it.
bool is_gradient_do(const Operator& op);

/// Replaces each Do by the operators inside it. Bound blobs take their outer names, and locals become `SCOPE/NAME`.
/// Throws if the net holds a backward Do.
void inline_do(Net& net);

}  // namespace backflow
