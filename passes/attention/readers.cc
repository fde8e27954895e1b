#include "passes/attention/readers.h"

namespace backflow::attention {

Readers::Readers(const Graph& graph) : readers_(graph.value_count()), places_(graph.value_count()) {
  visit(graph.top());
}

void Readers::visit(const Block& block) {
  int place = 0;
  for (const Node* node : block.nodes) {
    if (!node->outputs.empty()) places_[node->output()->id] = place++;
    for (const Value input : node->inputs) readers_[input->id].push_back(node);
    for (const Block* region : node->regions) visit(*region);
  }
  for (const Value result : block.results) readers_[result->id].push_back(nullptr);
}

const Node* Readers::only(Value value) const {
  const bool has_one = value->id < std::ssize(readers_) && of(value).size() == 1;
  const Node* node = has_one ? of(value)[0] : nullptr;
  return node != nullptr && !node->outputs.empty() && node->output()->block == value->block ? node : nullptr;
}

bool Readers::precedes(const Node& a, const Node& b) const {
  return a.output()->block == b.output()->block && places_[a.output()->id] < places_[b.output()->id];
}

}  // namespace backflow::attention
