// Removes the fields of a tape that no Pop's reader wants, from every Push and Pop that the tape can reach. If b is
// unused:
//
//   t = Push(t, a, b);  t, a, b = Pop(t)    =>   t = Push(t, a);  t, a = Pop(t)
//
#include <numeric>

#include "ops/primitives.h"
#include "ops/regions.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

// Groups the values that may hold the same tape. The fields of one group's records form groups too.
class TapeGroups {
 public:
  struct Group {
    std::vector<int> fields;    // a member of each field's group
    std::vector<bool> is_read;  // by field
    bool has_fields = false;
    bool is_exposed = false;  // to something that this pass does not understand
  };

  explicit TapeGroups(const Graph& graph) : parents_(graph.value_count()), groups_(graph.value_count()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    const std::vector<int> uses = count_uses(graph);
    for_each_node(graph.top(), [&](const Node& node) { link(node, uses); });
    for (const Values* values : {&graph.top().arguments, &graph.top().results}) {
      for (const Value value : *values) exposed_.push_back(value->id);
    }
    while (!exposed_.empty()) {
      Group& group = groups_[root(exposed_.back())];
      exposed_.pop_back();
      if (!std::exchange(group.is_exposed, true))
        exposed_.insert(exposed_.end(), group.fields.begin(), group.fields.end());
    }
  }

  const Group& of(Value value) { return groups_[root(value->id)]; }

 private:
  int root(int id) {
    while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
    return id;
  }

  void join(int a, int b) {
    for (std::vector<std::pair<int, int>> pending{{a, b}}; !pending.empty();) {
      const int kept = root(pending.back().first);
      const int gone = root(pending.back().second);
      pending.pop_back();
      if (kept == gone) continue;
      parents_[gone] = kept;
      absorb(kept, std::exchange(groups_[gone], {}), pending);
    }
  }

  void absorb(int id, Group other, std::vector<std::pair<int, int>>& to_join) {
    Group& group = groups_[id];
    if (!other.has_fields) return;
    if (!group.has_fields) {
      group = std::move(other);
    } else if (group.fields.size() != other.fields.size()) {
      exposed_.push_back(id);
      exposed_.insert(exposed_.end(), other.fields.begin(), other.fields.end());
    } else {
      for (size_t i = 0; i < group.fields.size(); ++i) {
        to_join.emplace_back(group.fields[i], other.fields[i]);
        group.is_read[i] = group.is_read[i] || other.is_read[i];
      }
    }
  }

  void link(const Node& node, const std::vector<int>& uses) {
    const auto join_sources = [&](const Values& values) {
      for (const Value value : values) for_each_source(value, [&](Value source) { join(value->id, source->id); });
    };
    if (!node.regions.empty()) {
      join_sources(node.outputs);
      for (const Block* region : node.regions) join_sources(region->arguments);
    } else if (node.is(kPush) || node.is(kPop)) {
      join(node.inputs[0]->id, node.output()->id);
      Group record{.has_fields = true};
      for (const Value field : ValueList(node.is(kPush) ? node.inputs : node.outputs).subspan(1)) {
        record.fields.push_back(field->id);
        record.is_read.push_back(node.is(kPop) && uses[field->id] > 0);
      }
      std::vector<std::pair<int, int>> to_join;
      absorb(root(node.output()->id), std::move(record), to_join);
      for (const auto& [a, b] : to_join) join(a, b);
    } else if (node.primitive->has(kAddsUp)) {
      for (const Value input : node.inputs) join(node.output()->id, input->id);
    } else if (node.primitive->apply != nullptr && !node.is(kNotEmpty)) {
      for (const Value input : node.inputs) exposed_.push_back(input->id);
      // The records of a tape that it makes have their fields whoever reads them.
      if (node.inputs.empty()) return;
      for (const Value output : node.outputs) exposed_.push_back(output->id);
    }
  }

  std::vector<int> parents_;
  std::vector<Group> groups_;
  std::vector<int> exposed_;
};

}  // namespace

bool remove_dead_fields(Graph& graph) {
  std::vector<Node*> users;
  for_each_node(graph.top(), [&](Node& node) {
    if (node.is(kPush) || node.is(kPop)) users.push_back(&node);
  });
  if (users.empty()) return false;
  TapeGroups groups(graph);
  bool changed = false;
  for (Node* node : users) {
    const TapeGroups::Group& group = groups.of(node->output());
    if (group.is_exposed) continue;
    Values& record = node->is(kPush) ? node->inputs : node->outputs;
    size_t kept = 1;
    for (size_t i = 1; i < record.size(); ++i) {
      if (!group.is_read[i - 1]) continue;
      if (node->is(kPop)) record[i]->index = static_cast<int>(kept);
      record[kept++] = record[i];
    }
    changed |= kept < record.size();
    record.resize(kept);
  }
  return changed;
}

}  // namespace backflow
