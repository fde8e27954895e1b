#include "graph/graph.h"

#include <utility>

namespace backflow {

Graph::Appending::Appending(Block& block, const Operator* origin)
    : graph_(*block.graph),
      block_(std::exchange(graph_.current_, &block)),
      origin_(std::exchange(graph_.origin_, origin)) {}

Graph::Appending::~Appending() {
  graph_.current_ = block_;
  graph_.origin_ = origin_;
}

Graph::Graph() : current_(&add_block()) {}

Node& Graph::add(const Primitive& primitive, ValueList inputs, Arguments arguments, size_t output_count) {
  Node& node = nodes_.emplace_back(primitive, std::move(arguments), origin_, &arena_);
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
