#include "onnx/import/node_order.h"

#include "runtime/fail.h"

namespace backflow::onnx {

std::unordered_set<std::string_view> values_of(const pb::GraphProto& graph) {
  std::unordered_set<std::string_view> values;
  for (const auto& input : graph.input()) values.insert(input.name());
  for (const auto& tensor : graph.initializer()) values.insert(tensor.name());
  for (const auto& tensor : graph.sparse_initializer()) values.insert(tensor.values().name());
  for (const pb::NodeProto& node : graph.node()) values.insert(node.output().begin(), node.output().end());
  return values;
}

std::vector<std::string_view> NodeOrders::reads_of(const pb::NodeProto& node) {
  std::vector<std::string_view> reads(node.input().begin(), node.input().end());
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (!attribute.has_g()) continue;
    const pb::GraphProto& graph = attribute.g();
    const std::unordered_set<std::string_view> own = values_of(graph);
    for (const std::string_view name : of(graph.node()).outer) {
      if (!own.contains(name)) reads.push_back(name);
    }
    for (const auto& output : graph.output()) {
      if (!own.contains(output.name())) reads.emplace_back(output.name());
    }
  }
  return reads;
}

const NodeOrders::Order& NodeOrders::of(const Nodes& nodes) {
  if (const auto known = orders_.find(&nodes); known != orders_.end()) return known->second;
  std::unordered_map<std::string_view, int> makers;
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].output()) {
      if (!name.empty() && !makers.emplace(name, i).second) fail("the value {} is defined twice", quote(name));
    }
  }
  enum State : uint8_t { kNew, kWaiting, kPlaced };
  struct Visit {
    int node;
    std::vector<std::string_view> reads;
    size_t next = 0;
  };
  Order order;
  std::unordered_set<std::string_view> outer;
  std::vector<State> states(nodes.size(), kNew);
  std::vector<Visit> path;
  const auto visit = [&](int node) {
    if (states[node] != kNew) return;
    states[node] = kWaiting;
    path.push_back({node, reads_of(nodes[node])});
  };
  for (int first = 0; first < nodes.size(); ++first) {
    for (visit(first); !path.empty();) {
      Visit& last = path.back();
      if (last.next == last.reads.size()) {
        states[last.node] = kPlaced;
        order.nodes.push_back(&nodes[last.node]);
        path.pop_back();
        continue;
      }
      const std::string_view name = last.reads[last.next++];
      const auto maker = makers.find(name);
      if (maker == makers.end()) {
        if (outer.insert(name).second) order.outer.push_back(name);
        continue;
      }
      if (states[maker->second] == kWaiting) fail("the graph has a cycle: the value {} depends on itself", quote(name));
      if (maker->second > last.node) order.early.push_back(name);
      visit(maker->second);
    }
  }
  return orders_[&nodes] = std::move(order);
}

}  // namespace backflow::onnx
