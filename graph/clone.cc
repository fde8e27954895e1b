#include "graph/clone.h"

#include <optional>

namespace backflow {

Value Cloner::operator[](Value original) const {
  const auto found = stand_ins_.find(original.operator->());
  return found == stand_ins_.end() ? original : found->second;
}

void Cloner::note_copy(Value original, Value copy) {
  if (serving_ == Serving::kOriginal && copy->name.empty()) copy->name = original->name;
  map(original, copy);
}

void Cloner::clone(const Node& node) {
  std::optional<Graph::Appending> appending;
  std::optional<Graph::InScope> in_scope;
  if (serving_ == Serving::kOriginal) {
    appending.emplace(graph_.current_block(), node.origin);
    in_scope.emplace(graph_, graph_.scopes().at(node.scope->path()));
  }
  std::vector<Value> inputs;
  inputs.reserve(node.inputs.size());
  for (const Value input : node.inputs) inputs.push_back((*this)[input]);
  std::vector<Value> outputs = rule_ ? rule_(node, inputs) : std::vector<Value>();
  if (outputs.empty()) {
    Node& copy = graph_.add(*node.primitive, inputs, node.arguments, node.outputs.size());
    for (const Block* region : node.regions) fill(graph_.add_region(copy), *region);
    outputs.assign(copy.outputs.begin(), copy.outputs.end());
  }
  for (const Value output : node.outputs) note_copy(output, outputs[output->index]);
}

void Cloner::clone(std::span<Node* const> nodes) {
  for (const Node* node : nodes) clone(*node);
}

std::vector<Value> Cloner::call(const Block& block, ValueList arguments) {
  for (const Value argument : block.arguments) note_copy(argument, arguments[argument->index]);
  clone(block.nodes);
  std::vector<Value> results;
  results.reserve(block.results.size());
  for (const Value result : block.results) results.push_back((*this)[result]);
  return results;
}

void Cloner::fill(Block& empty, const Block& from) {
  const Graph::Appending appending(empty);
  for (size_t i = 0; i < from.arguments.size(); ++i) graph_.add_argument(empty);
  const std::vector<Value> results = call(from, ValueList(empty.arguments));
  empty.results.assign(results.begin(), results.end());
}

}  // namespace backflow
