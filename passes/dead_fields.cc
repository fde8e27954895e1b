// Removes the fields of a tape that no Pop's reader wants, from every Push and Pop that the tape can reach. If b is
// unused:
//
//   t = Push(t, a, b);  t, a, b = Pop(t)    =>   t = Push(t, a);  t, a = Pop(t)
//
#include <unordered_map>

#include "ops/primitives.h"
#include "passes/passes.h"
#include "passes/tape_groups.h"

namespace backflow {

bool remove_dead_fields(Graph& graph) {
  std::vector<Node*> users;
  for_each_node(graph.top(), [&](Node& node) {
    if (node.is(kPush) || node.is(kPop)) users.push_back(&node);
  });
  if (users.empty()) return false;
  const TapeGroups groups(graph);
  const std::vector<int> uses = count_uses(graph);
  const std::vector<bool> is_exposed = groups.exposed(graph);
  std::unordered_map<int, std::vector<bool>> is_read;  // by group and field
  std::erase_if(users, [&](const Node* node) { return is_exposed[groups.of(node->output())]; });
  for (const Node* node : users) {
    std::vector<bool>& fields = is_read[groups.of(node->output())];
    fields.resize(groups.fields(groups.of(node->output())).size());
    for (size_t i = 1; node->is(kPop) && i < node->outputs.size(); ++i) {
      if (uses[node->outputs[i]->id] > 0) fields[i - 1] = true;
    }
  }
  bool changed = false;
  for (Node* node : users) {
    const std::vector<bool>& fields = is_read[groups.of(node->output())];
    Values& record = node->is(kPush) ? node->inputs : node->outputs;
    size_t kept = 1;
    for (size_t i = 1; i < record.size(); ++i) {
      if (!fields[i - 1]) continue;
      if (node->is(kPop)) record[i]->index = static_cast<int>(kept);
      record[kept++] = record[i];
    }
    changed |= kept < record.size();
    record.resize(kept);
  }
  return changed;
}

}  // namespace backflow
