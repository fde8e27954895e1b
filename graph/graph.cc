#include "graph/graph.h"

#include <utility>

#include "graph/clone.h"
#include "runtime/bounds.h"

namespace backflow {

Graph::InScope::InScope(Graph& graph, const Scope& scope) : graph_(graph), scope_(graph.scope_) {
  graph.scopes_.require_own(scope);
  graph.scope_ = &scope;
}

Graph::Appending::Appending(Block& block) : Appending(block, block.graph->origin_, *block.graph->scope_) {}

Graph::Appending::Appending(Block& block, const Operator* origin)
    : Appending(block, origin, block.graph->scopes_.at(origin == nullptr ? std::string_view() : origin->scope)) {}

Graph::Appending::Appending(Block& block, const Node& model) : Appending(block, model.origin, *model.scope) {}

Graph::Appending::Appending(Block& block, const Operator* origin, const Scope& scope)
    : in_scope_(*block.graph, scope),
      graph_(*block.graph),
      block_(std::exchange(graph_.current_, &block)),
      origin_(std::exchange(graph_.origin_, origin)) {}

Graph::Appending::~Appending() {
  graph_.current_ = block_;
  graph_.origin_ = origin_;
}

Graph::Graph() : current_(&add_block()) {}

Graph::Graph(const Graph& other) : Graph() { Cloner(*this, Cloner::Serving::kOriginal).fill(top(), other.top()); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the node takes the arguments.
Node& Graph::add(const Primitive& primitive, ValueList inputs, Arguments arguments, size_t output_count) {
  stop_if_cancelled();  // Whatever builds or rewrites a graph comes by here.
  const Arguments& kept = arguments.empty() ? arguments_.front() : arguments_.emplace_back(std::move(arguments));
  Node& node = *allocator_.new_object<Node>(primitive, kept, origin_, *scope_, &arena_);
  node.inputs.assign(inputs.begin(), inputs.end());
  node.outputs.reserve(output_count);
  for (size_t i = 0; i < output_count; ++i) add_output(node, *current_);
  current_->nodes.push_back(&node);
  return node;
}

Value Graph::define(Node* node, Block& block, Values& list) {
  const Value::Definition definition{node, &block, value_count_++, static_cast<int>(list.size())};
  return list.emplace_back(allocator_.new_object<Value::Definition>(definition));
}

Value Graph::add_output(Node& node, Block& block) { return define(&node, block, node.outputs); }

Value Graph::add_argument(Block& block) { return define(nullptr, block, block.arguments); }

Block& Graph::add_block() {
  blocks_.push_back({this, nullptr, block_count(), Values(&arena_), std::pmr::vector<Node*>(&arena_), Values(&arena_)});
  return blocks_.back();
}

Block& Graph::add_region(Node& owner) {
  Block& region = add_block();
  region.owner = &owner;
  owner.regions.push_back(&region);
  return region;
}

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.value_count());
  const auto count = [&](const Values& values) {
    for (const Value value : values) ++uses[value->id];
  };
  count(graph.top().results);
  for_each_node(graph.top(), [&](const Node& node) {
    count(node.inputs);
    for (const Block* region : node.regions) count(region->results);
  });
  return uses;
}

void append_node(Block& block, Node& node) {
  for (const Value output : node.outputs) output->block = &block;
  block.nodes.push_back(&node);
}

}  // namespace backflow
