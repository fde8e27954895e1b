// The blobs of the subnets of an If or a While, which share the workspace of the net around them.
#pragma once

#include <backflow/net.h>

namespace backflow {

inline bool shares_workspace(const Operator& op) {
  return op.domain.empty() && (op.type == "If" || op.type == "While");
}

/// These look at any depth.
bool subnets_read(const Operator& op, const std::string& name);
bool subnets_write(const Operator& op, const std::string& name);
/// What the subnets write, each once and in order, but first what they never read.
std::vector<std::string> subnet_outputs(const Operator& op);

}  // namespace backflow
