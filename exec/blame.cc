#include "exec/blame.h"

#include <algorithm>

#include "graph/places.h"

namespace backflow {
namespace {

// The inputs of an operator that lead to a node, which may lie deep inside its lowering.
void find_operands(const Node& node, std::vector<Value>& found) {
  for (const Value input : node.inputs) {
    if (input->node != nullptr && input->node->origin == node.origin && input->name.empty()) {
      find_operands(*input->node, found);
    } else if (!input->name.empty() && std::find(found.begin(), found.end(), input) == found.end()) {
      found.push_back(input);
    }
  }
}

}  // namespace

void blame(const Node& node, const Types& types, const Error& error,
           const std::function<std::string(size_t)>& describe_input) {
  if (node.origin == nullptr) throw error;
  InputNotes notes;
  std::vector<Value> operands;
  find_operands(node, operands);
  for (const Value operand : operands) {
    const auto direct = std::find(node.inputs.begin(), node.inputs.end(), operand);
    if (direct != node.inputs.end()) {
      notes.add(operand->name, describe_input(direct - node.inputs.begin()));
    } else if (types[operand].is_tensor()) {
      notes.add(operand->name, to_string(types[operand]));
    }
  }
  fail_at(*node.origin, error, notes);
}

}  // namespace backflow
