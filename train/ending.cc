#include "train/ending.h"

#include <algorithm>
#include <set>

#include "controlflow/dataflow.h"
#include "controlflow/map.h"
#include "graph/clone.h"
#include "graph/places.h"
#include "ops/half.h"
#include "ops/primitives.h"
#include "ops/regions.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"

namespace backflow {
namespace {

Squashing squashing_by(const Node& node) {
  return node.is(kSoftmax) ? Squashing::kSoftmax : node.is(kSigmoid) ? Squashing::kSigmoid : Squashing::kNone;
}

// Models in mixed precision often end in a cast.
bool changes_precision(const Node& node) {
  return node.is(kRoundToHalf) || node.is(kCastLike) || (node.is(kCast) && is_float(node.args().dtype("to")));
}

bool keeps_values(const Node& node) {
  return node.primitive->has(kView) || passes_on(node) || node.is(kTranspose) || changes_precision(node);
}

}  // namespace

Ending::Ending(Graph& graph, const Net& net, const std::string& output)
    : graph_(graph), holds_(graph.value_count()), logits_(graph.value_count()) {
  const std::vector<std::string> written = written_blobs(net);
  std::set<Squashing> kinds;
  for (std::vector<Value> pending{graph.top().results[0]}; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (holds_[value->id] || value.made_by(kUnset) != nullptr) continue;
    holds_[value->id] = true;
    if (crosses_regions(value)) {
      for_each_source(value, [&](Value source) { pending.push_back(source); });
    } else if (value->node == nullptr) {
      // A blob that the net writes has its first value only after a loop of no trips, or an untaken branch.
      if (std::ranges::count(written, value->name) == 0) kinds.insert(Squashing::kNone);
    } else if (keeps_values(*value->node)) {
      pending.push_back(value->node->inputs[0]);
    } else if (value->node->is(kMap)) {
      const Net& function = row_function(value->node->args());
      kinds.insert(squashing_of(function, function.outputs[value->index]));
    } else {
      kinds.insert(squashing_by(*value->node));
    }
  }
  if (kinds.size() > 1) {
    fail(
        "{} comes from a softmax or a sigmoid on some paths only, so it is neither logits nor probabilities. "
        "Choose an output that holds logits.",
        quote(output));
  }
  if (!kinds.empty()) squashing_ = *kinds.begin();
}

Value Ending::logits_of(Value value) {
  if (logits_[value->id]) return logits_[value->id];
  return graph_.add(kUnset, {}).output();
}

void Ending::repeat(Block& block) {
  const std::vector<Node*> lifted(block.nodes.begin(), block.nodes.end());
  block.nodes.clear();
  for (Node* node : lifted) {
    const Graph::Appending appending(block, *node);
    const bool is_part = std::ranges::any_of(node->outputs, [&](Value output) { return holds(output); });
    if (is_part && (node->is(kCall) || node->is(kMap))) {
      // The way round a Call would pass its backward_net by, and a Map has no regions to go through.
      fail("the model's last softmax or sigmoid is applied before or inside {}. Choose an output that holds logits.",
           label(*node->origin));
    }
    if (node->is(kIf) || node->is(kLoop)) repeat_through(*node);
    block.nodes.push_back(node);
    if (!is_part || !node->regions.empty()) continue;
    if (node->is(kRoundToHalf)) {
      logits_[node->output()->id] = logits_of(node->inputs[0]);  // The model does not round these.
    } else if (keeps_values(*node)) {
      Cloner cloner(graph_, Cloner::Serving::kCurrent);
      cloner.map(node->inputs[0], logits_of(node->inputs[0]));
      cloner.clone({&node, 1});
      logits_[node->output()->id] = cloner[node->output()];
      logits_[node->output()->id]->name = reserved::kLogits;
    } else {
      logits_[node->output()->id] = node->inputs[0];
    }
  }
}

// It adds to the current block only what must come before the node.
void Ending::repeat_through(Node& node) {
  std::vector<std::pair<size_t, size_t>> twins;  // the places of an output and of its logits
  for (size_t i = 0, count = node.outputs.size(); i < count; ++i) {
    const auto is_argument = [&](const Block* region) { return node.is(kLoop) && holds(region->arguments[i]); };
    if (!holds(node.outputs[i]) && std::ranges::none_of(node.regions, is_argument)) continue;
    const Value first = node.is(kLoop) ? logits_of(node.inputs[i]) : node.inputs[0];
    const Value twin = node.is(kLoop) ? add_carry(node, first) : add_merge(node, first, first);
    twin->name = reserved::kLogits;
    logits_[node.outputs[i]->id] = twin;
    for (const Block* region : node.regions) {
      if (node.is(kLoop)) logits_[region->arguments[i]->id] = region->arguments.back();
    }
    twins.emplace_back(i, twin->index);
  }
  for (Block* region : node.regions) {
    repeat(*region);
    const Graph::Appending appending(*region);
    for (const auto& [place, twin] : twins) result_for(*region, twin) = logits_of(result_for(*region, place));
  }
}

Value Ending::add_logits() {
  const Value output = graph_.top().results[0];
  if (squashing_ == Squashing::kNone) return output;
  repeat(graph_.top());
  return logits_of(output);
}

}  // namespace backflow
