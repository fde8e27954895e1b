// Where exporters note the module that a node belongs to.
#pragma once

#include <optional>
#include <string>

#include "proto/onnx.pb.h"

namespace backflow::onnx {

/// The scope in the node's metadata under "backflow.scope", which export writes.
std::optional<std::string> own_scope(const pb::NodeProto& node);
/// The scope as either of PyTorch's exporters writes it. Empty if the node has none.
std::string torch_scope(const pb::NodeProto& node);

}  // namespace backflow::onnx
