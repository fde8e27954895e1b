#include "exec/first_state.h"

#include <algorithm>
#include <string>
#include <unordered_map>

#include "ops/updates.h"
#include "runtime/binding.h"

namespace backflow {

FirstState::FirstState(const Graph& graph, std::span<const std::string> stores) {
  const Block& top = graph.top();
  const auto starts_state = [](const Node* node) { return node->is(kZerosIfUnset) || node->is(kStepCount); };
  if (std::ranges::none_of(top.nodes, starts_state)) return;
  const std::vector<int> uses = count_uses(graph);
  std::vector<int> input_of(graph.value_count(), -1);
  for (int input = 0; const Value argument : top.arguments) {
    if (uses[argument->id] > 0) input_of[argument->id] = input++;
  }
  std::unordered_map<std::string_view, int> store_of;
  for (const std::string& name : stores) store_of.emplace(name, store_of.size());

  // Zeros are as good as nothing only to these readers, and to a StepCount only if its own count is given too.
  std::vector<Part> parts;
  std::vector<int> known_reads(graph.value_count());
  std::vector<Value> states;
  for (const Node* node : top.nodes) {
    if (!starts_state(node)) continue;
    const Value state = node->inputs[0];
    const bool counts = node->is(kStepCount);
    const int weight = counts ? -1 : input_of[node->inputs[1]->id];
    if (input_of[state->id] < 0 || !store_of.contains(state->name) || (!counts && weight < 0)) return;
    parts.push_back({input_of[state->id], store_of[state->name], weight});
    states.push_back(state);
    for (const Value input : ValueList(node->inputs).first(counts ? 3 : 1)) ++known_reads[input->id];
  }
  std::vector<bool> is_state(graph.value_count());
  for (const Value state : states) {
    if (is_state[state->id] || known_reads[state->id] != uses[state->id]) return;
    is_state[state->id] = true;
  }
  const auto has_other_state = [&](const Node* node) { return node->is(kStepCount) && !is_state[node->inputs[1]->id]; };
  if (std::ranges::none_of(top.nodes, has_other_state)) parts_ = std::move(parts);
}

bool FirstState::is_due(std::span<const Blob* const> inputs) const {
  return !parts_.empty() && std::ranges::all_of(parts_, [&](const Part& part) {
    return !inputs[part.input]->is_set() && (part.weight < 0 || inputs[part.weight]->is_tensor());
  });
}

void FirstState::set(Workspace& workspace, std::span<const Blob* const> inputs, std::span<Blob* const> stores) const {
  const Tensor count = Tensor::scalar(int64_t{0});
  for (const Part& part : parts_) {
    const Tensor& like = part.weight < 0 ? count : inputs[part.weight]->tensor();
    WorkspaceBinding::store(workspace, *stores[part.store], Tensor::zeros(like.dtype(), like.shape()));
  }
}

void FirstState::unset(Workspace& workspace, std::span<Blob* const> stores) const {
  for (const Part& part : parts_) WorkspaceBinding::store(workspace, *stores[part.store], Blob());
}

}  // namespace backflow
