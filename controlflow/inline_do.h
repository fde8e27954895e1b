#pragma once

#include <backflow/net.h>

namespace backflow {

/// A backward Do that Caffe2 wrote. It pops workspaces at run time, so only the interpreter can follow it.
bool is_gradient_do(const Operator& op);

/// Replaces each Do by the operators inside it. Bound blobs take their outer names, and locals become `SCOPE/NAME`.
/// Throws if the net holds a backward Do.
void inline_do(Net& net);

}  // namespace backflow
