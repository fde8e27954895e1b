// A write to some rows of a table costs only those rows if it is the table's last reader. So it waits until its result
// is needed, and lets the other readers go first:
//
//   z = Scatter(y, v, i)              a = Gather(y, j)
//   a = Gather(y, j)           =>     z = Scatter(y, v, i)
//   b = Gather(z, j)                  b = Gather(z, j)
//
// A backward pass asks for shapes long after it needs the elements, so each Shape moves up to what it measures.
#include <unordered_map>

#include "ops/placing.h"
#include "passes/adding_scatters.h"
#include "passes/passes.h"

namespace backflow {
namespace {

class WriteDelayer {
 public:
  WriteDelayer(const Graph& graph, const Types& types) : types_(types), is_waiting_(graph.value_count()) {}

  void reorder(Block& block) {
    const std::vector<Node*> old(block.nodes.begin(), block.nodes.end());
    block.nodes.clear();
    for (Node* node : old) {
      if (can_measure_early(*node, block)) measures_[node->inputs[0]->id].push_back(node);
    }
    append_measures(block, block.arguments);
    std::vector<Node*> waiting;
    for (Node* node : old) {
      // Regions read values without listing them, and updates must stay behind all that can fail.
      if (!node->regions.empty() || node->primitive->has(kUpdate)) place_all(block, waiting);
      for (Block* region : node->regions) reorder(*region);
      const bool waits = node->is(kScatter) || is_adding_scatter(*node->primitive) ||
                         (node->primitive->has(kView) && is_waiting_[node->inputs[0]->id]);
      for (const Value input : ValueList(node->inputs).subspan(waits ? 1 : 0)) place(block, input);
      if (waits) is_waiting_[node->output()->id] = true;
      if (!can_measure_early(*node, block)) waits ? waiting.push_back(node) : append(block, *node);
    }
    place_all(block, waiting);
  }

 private:
  bool can_measure_early(const Node& node, const Block& block) const {
    if (!node.primitive->has(kMeasures) || node.inputs[0]->block != &block) return false;
    const Type& type = types_[node.inputs[0]];
    return type.is_tensor() && !type.partial && types_.refusal(node) == nullptr;
  }

  void append(Block& block, Node& node) {
    block.nodes.push_back(&node);
    append_measures(block, node.outputs);
  }

  void append_measures(Block& block, const Values& values) {
    for (size_t i = 0; i < values.size() && !measures_.empty(); ++i) {
      if (const auto entry = measures_.extract(values[i]->id)) {
        for (Node* measure : entry.mapped()) append(block, *measure);
      }
    }
  }

  // A node that waits can only be waiting for its first input.
  void place(Block& block, Value value) {
    std::vector<Node*> chain;
    for (; is_waiting_[value->id]; value = value->node->inputs[0]) {
      is_waiting_[value->id] = false;
      chain.push_back(value->node);
    }
    for (; !chain.empty(); chain.pop_back()) append(block, *chain.back());
  }

  void place_all(Block& block, std::vector<Node*>& waiting) {
    for (const Node* node : std::exchange(waiting, {})) place(block, node->output());
  }

  const Types& types_;
  std::vector<bool> is_waiting_;                          // by value
  std::unordered_map<int, std::vector<Node*>> measures_;  // by value
};

}  // namespace

void delay_writes(Graph& graph, const Types& types) { WriteDelayer(graph, types).reorder(graph.top()); }

}  // namespace backflow
