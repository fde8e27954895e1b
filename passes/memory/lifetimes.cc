#include "passes/memory/lifetimes.h"

#include <algorithm>
#include <numeric>

#include "ops/primitives.h"
#include "passes/fused.h"

namespace backflow {

int64_t bytes_of(const Type& type) {
  constexpr int64_t kMostElements = int64_t{1} << 36;  // So that sums do not overflow.
  if (!type.is_static()) return 0;
  return std::min(type.shape.size(), kMostElements) * static_cast<int64_t>(size_of(type.dtype));
}

bool makes_much(const Graph& graph, const Types& types) {
  int64_t total = 0;
  for (const Node* node : graph.top().nodes) {
    if (node->primitive->has(kView) || node->primitive->has(kUpdate)) continue;
    for (const Value output : node->outputs) total += bytes_of(types[output]);
  }
  return total >= kLargeRunBytes;
}

bool is_movable(const Node& node, const Types& types) {
  if (node.primitive->has(kUpdate) || std::ranges::any_of(node.inputs, [&](Value x) { return types[x].partial; }))
    return false;
  return node.is(kFusedChain) ? types[node.output()].is_static() : node.regions.empty() && types.cannot_fail(node);
}

Lifetimes::Lifetimes(const Graph& graph, const Types& types)
    : sources_(graph.value_count()), memories_(graph.value_count()), read_at_(graph.top().nodes.size() + 1) {
  const Block& top = graph.top();
  int position = 0;
  const auto read = [&](Value value) -> Memory& {
    read_at_[position].push_back(value);
    Memory& memory = memories_[source(value)->id];
    if (memory.reads.empty() || memory.reads.back() != position) memory.reads.push_back(position);
    return memory;
  };
  const auto capture = [&](const Values& values) {
    for (const Value value : values) {
      if (value->block == &top) read(value).is_captured = true;
    }
  };
  for (const Value argument : top.arguments) sources_[argument->id] = argument;
  for (const Node* node : top.nodes) {
    const bool is_update = node->primitive->has(kUpdate);
    const bool shares = node->primitive->has(kView) && is_movable(*node, types);
    if (shares) read_at_[position].push_back(node->inputs[0]);
    for (const Value input : ValueList(node->inputs).subspan(shares ? 1 : 0)) read(input).is_for_end |= is_update;
    // A chain lists what it reads.
    for (const Block* region : node->is(kFusedChain) ? std::span<Block* const>() : std::span(node->regions)) {
      capture(region->results);
      for_each_node(*region, [&](const Node& inner) {
        capture(inner.inputs);
        for (const Block* nested : inner.regions) capture(nested->results);
      });
    }
    const bool takes_memory = !shares && !is_update && !node->is(kConstant) && !node->is(kZerosIfUnset);
    for (const Value output : node->outputs) {
      sources_[output->id] = shares ? source(node->inputs[0]) : output;
      memories_[output->id] = {.bytes = takes_memory ? bytes_of(types[output]) : 0, .made_at = position};
    }
    ++position;
  }
  for (const Value result : top.results) read(result).is_for_end = true;
}

std::vector<int64_t> Lifetimes::held(bool with_end) const {
  std::vector<int64_t> bytes(read_at_.size() + 1);
  for (const Memory& memory : memories_) {
    if (memory.bytes == 0 || (memory.is_for_end && !with_end)) continue;
    bytes[memory.made_at] += memory.bytes;
    bytes[(memory.reads.empty() ? memory.made_at : memory.reads.back()) + 1] -= memory.bytes;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

}  // namespace backflow
