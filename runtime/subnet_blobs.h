// The blobs of the subnets of an If or a While, which share the workspace of the net around them.
#pragma once

#include <backflow/net.h>

#include "runtime/name_table.h"

namespace backflow {

inline bool shares_workspace(const Operator& op) {
  return op.domain.empty() && (op.type == "If" || op.type == "While");
}

/// At any depth, each once, in the order in which they first appear.
struct SubnetBlobs {
  explicit SubnetBlobs(const Operator& op);

  NameTable read;
  NameTable written;
};

}  // namespace backflow
