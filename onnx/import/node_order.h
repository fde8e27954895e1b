// ONNX asks for nodes in an order in which they can run, but editing tools do not always keep it.
#pragma once

#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "proto/onnx.pb.h"

namespace backflow::onnx {

using Nodes = google::protobuf::RepeatedPtrField<pb::NodeProto>;

/// What the graph itself defines.
std::unordered_set<std::string_view> values_of(const pb::GraphProto& graph);

class NodeOrders {
 public:
  struct Order {
    std::vector<const pb::NodeProto*> nodes;  ///< Each after those that it reads, and otherwise as in the file.
    std::vector<std::string_view> outer;      ///< What they and their subgraphs read, and none of them makes.
    std::vector<std::string_view> early;      ///< What the file reads before the node that makes it.
  };

  /// Throws for a cycle.
  const Order& of(const Nodes& nodes);

 private:
  std::vector<std::string_view> reads_of(const pb::NodeProto& node);

  std::unordered_map<const Nodes*, Order> orders_;
};

}  // namespace backflow::onnx
