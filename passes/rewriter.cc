#include "passes/rewriter.h"

#include "ops/primitives.h"

namespace backflow {

Rewriter::Rewriter(Graph& target, Types& table, const Rule& rule)
    : graph(target), types(table), rule_(rule), uses_(count_uses(target)) {}

bool Rewriter::run(Graph& graph, Types& types, const Rule& rule) {
  Rewriter edit(graph, types, rule);
  edit.rewrite(graph.top());
  return !edit.replacements_.empty();
}

Value Rewriter::resolve(Value value) const {
  while (value->id < std::ssize(replacements_) && replacements_[value->id]) value = replacements_[value->id];
  return value;
}

void Rewriter::rewrite(Block& block) {
  const std::vector<Node*> old(block.nodes.begin(), block.nodes.end());
  block.nodes.clear();
  for (Node* node : old) {
    for (Value& input : node->inputs) input = resolve(input);
    for (Block* region : node->regions) rewrite(*region);
    const Graph::Appending appending(block, *node);
    typed_ = block.nodes.size();
    first_new_value_ = graph.value_count();
    const bool goes = rule_(*this, *node);
    type_new_nodes();
    if (!goes) block.nodes.push_back(node);
  }
  for (Value& result : block.results) result = resolve(result);
}

void Rewriter::type_new_nodes() {
  for (const auto& nodes = graph.current_block().nodes; typed_ < nodes.size(); ++typed_) {
    const Node& node = *nodes[typed_];
    if (node.regions.empty()) types.infer(node);
    uses_.resize(graph.value_count());
    // Older values keep their counts, since a new node reads them in the place of one that goes.
    for (const Value input : node.inputs) uses_[input->id] += input->id >= first_new_value_ ? 1 : 0;
  }
}

const Type& Rewriter::type(Value value) {
  type_new_nodes();
  return types[value];
}

bool Rewriter::replace(Value old, Value fresh) {
  replacements_.resize(graph.value_count());
  uses_.resize(graph.value_count());
  replacements_[old->id] = fresh;
  uses_[fresh->id] += uses_[old->id];
  if (fresh->name.empty()) fresh->name = old->name;

  return true;
}

Node* Rewriter::sole_use_of(Value value, const Primitive& primitive) const {
  return uses(value) == 1 && value->block == &graph.current_block() ? value.made_by(primitive) : nullptr;
}

Value Rewriter::reshaped(Value x, const Shape& shape) {
  if (type(x).shape == shape) return x;
  return reshape(x, integers(graph, std::span(shape.begin(), shape.end())));
}

}  // namespace backflow
