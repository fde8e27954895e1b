#include "passes/tape_groups.h"

#include <numeric>

#include "ops/primitives.h"
#include "ops/regions.h"

namespace backflow {

TapeGroups::TapeGroups(const Graph& graph) : parents_(graph.value_count()), records_(graph.value_count()) {
  std::iota(parents_.begin(), parents_.end(), 0);
  for_each_node(graph.top(), [&](const Node& node) { link(node); });
  for (int id = 0; id < std::ssize(parents_); ++id) {
    parents_[id] = root(id);
    for (int& field : records_[id].fields) field = root(field);
  }
  while (!unruly_.empty()) {
    Record& record = records_[parents_[unruly_.back()]];
    unruly_.pop_back();
    if (!std::exchange(record.is_unruly, true))
      unruly_.insert(unruly_.end(), record.fields.begin(), record.fields.end());
  }
}

std::vector<bool> TapeGroups::exposed(const Graph& graph) const {
  std::vector<int> pending;
  const auto expose = [&](const Values& values) {
    for (const Value value : values) pending.push_back(of(value));
  };
  expose(graph.top().arguments);
  expose(graph.top().results);
  for_each_node(graph.top(), [&](const Node& node) {
    const bool is_understood = node.is(kPush) || node.is(kPop) || node.is(kNotEmpty) || node.primitive->has(kAddsUp);
    if (is_understood || node.primitive->apply == nullptr || node.inputs.empty()) return;
    expose(node.inputs);
    expose(node.outputs);  // The records of a tape that it makes have their fields whoever reads them.
  });
  std::vector<bool> found(records_.size());
  for (size_t group = 0; group < found.size(); ++group) found[group] = records_[group].is_unruly;
  while (!pending.empty()) {
    const int group = pending.back();
    pending.pop_back();
    if (!found[group]) pending.insert(pending.end(), fields(group).begin(), fields(group).end());
    found[group] = true;
  }
  return found;
}

int TapeGroups::root(int id) {
  while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
  return id;
}

void TapeGroups::join(int a, int b) {
  for (to_join_.emplace_back(a, b); !to_join_.empty();) {
    const int kept = root(to_join_.back().first);
    const int gone = root(to_join_.back().second);
    to_join_.pop_back();
    if (kept == gone) continue;
    parents_[gone] = kept;
    absorb(kept, std::exchange(records_[gone], {}));
  }
}

void TapeGroups::absorb(int id, Record other) {
  Record& record = records_[id];
  if (!other.is_known) return;
  if (!record.is_known) {
    record = std::move(other);
  } else if (record.fields.size() != other.fields.size()) {
    unruly_.push_back(id);
    unruly_.insert(unruly_.end(), other.fields.begin(), other.fields.end());
  } else {
    for (size_t i = 0; i < record.fields.size(); ++i) to_join_.emplace_back(record.fields[i], other.fields[i]);
  }
}

void TapeGroups::link(const Node& node) {
  const auto join_sources = [&](const Values& values) {
    for (const Value value : values) for_each_source(value, [&](Value source) { join(value->id, source->id); });
  };
  if (node.is(kIf) || node.is(kLoop) || node.is(kCall)) {
    join_sources(node.outputs);
    for (const Block* region : node.regions) join_sources(region->arguments);
  } else if (node.is(kPush) || node.is(kPop)) {
    Record record{.is_known = true};
    for (const Value field : ValueList(node.is(kPush) ? node.inputs : node.outputs).subspan(1))
      record.fields.push_back(field->id);
    absorb(root(node.output()->id), std::move(record));
    join(node.inputs[0]->id, node.output()->id);
  } else if (node.primitive->has(kAddsUp)) {
    for (const Value input : node.inputs) join(node.output()->id, input->id);
  }
}

}  // namespace backflow
