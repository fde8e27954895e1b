#include "graph/graph.h"

#include <utility>

#include "graph/copy.h"
#include "runtime/bounds.h"

namespace backflow {

namespace {

void note_copy(Value old, Value copy, std::vector<Value>& copies) {
  copy->name = old->name;
  copies[old->id] = copy;
}

void copy_block(const Block& from, Block& to, std::vector<Value>& copies) {
  for (const Value argument : from.arguments) note_copy(argument, to.graph->add_argument(to), copies);
  copy_nodes(from.nodes, to, copies);
  for (const Value result : from.results) to.results.push_back(copies[result->id]);
}

}  // namespace

void copy_nodes(std::span<Node* const> nodes, Block& to, std::vector<Value>& copies) {
  Graph& graph = *to.graph;
  for (const Node* node : nodes) {
    const Graph::Appending appending(to, node->origin);
    const Graph::InScope in_scope(graph, graph.scopes().at(node->scope->path()));
    Node& copy = graph.add(*node->primitive, {}, node->arguments, node->outputs.size());
    for (const Value input : node->inputs) copy.inputs.push_back(copies[input->id]);
    for (const Block* region : node->regions) copy_block(*region, graph.add_region(copy), copies);
    for (const Value output : node->outputs) note_copy(output, copy.outputs[output->index], copies);
  }
}

Graph::InScope::InScope(Graph& graph, const Scope& scope) : graph_(graph), scope_(graph.scope_) {
  graph.scopes_.require_own(scope);
  graph.scope_ = &scope;
}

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

Graph::Graph(const Graph& other) : Graph() {
  std::vector<Value> copies(other.value_count());
  copy_block(other.top(), top(), copies);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the node takes the arguments.
Node& Graph::add(const Primitive& primitive, ValueList inputs, Arguments arguments, size_t output_count) {
  stop_if_cancelled();  // Whatever builds or rewrites a graph comes by here.
  Node& node = nodes_.emplace_back(primitive, std::move(arguments), origin_, *scope_, &arena_);
  node.inputs.assign(inputs.begin(), inputs.end());
  node.outputs.reserve(output_count);
  for (size_t i = 0; i < output_count; ++i) add_output(node, *current_);
  current_->nodes.push_back(&node);
  return node;
}

Value Graph::add_output(Node& node, Block& block) {
  values_.push_back({&node, &block, value_count(), static_cast<int>(node.outputs.size())});
  return node.outputs.emplace_back(&values_.back());
}

Value Graph::add_argument(Block& block) {
  values_.push_back({nullptr, &block, value_count(), static_cast<int>(block.arguments.size())});
  return block.arguments.emplace_back(&values_.back());
}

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

}  // namespace backflow
