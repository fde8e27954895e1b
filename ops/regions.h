// The primitives that hold regions, and how to build them. Builders add to the graph's current block.
#pragma once

#include <functional>
#include <vector>

#include "graph/primitive.h"

namespace backflow {

/// If(condition) runs region 0 or region 1, and gives its results. Regions take no arguments.
extern const Primitive kIf;

/// Loop(carries...) runs its head, then for as long as the head's first result holds its body and its head again.
/// Each region takes the carries and gives them back. The outputs are what the head gave last.
/// Run backwards, head (body head)* is the same pattern, so the form is closed under differentiation.
extern const Primitive kLoop;

/// Call(inputs...) gives what region 0 makes of them. Region 1, if there is one, is its gradient rule: from the inputs,
/// the outputs and their gradients to the gradient of each input. Neither reads anything but its arguments.
extern const Primitive kCall;

inline Block& head_of(const Node& loop) { return *loop.regions[0]; }
inline Block& body_of(const Node& loop) { return *loop.regions[1]; }
/// What a region of an If or a Loop gives for output i.
inline Value& result_for(Block& region, size_t i) {
  return region.results[region.results.size() - region.owner->outputs.size() + i];
}

/// Builds a region's nodes from its arguments, and gives its results.
using RegionBuilder = std::function<std::vector<Value>(ValueList arguments)>;

Block& add_region(Node& owner, size_t argument_count, const RegionBuilder& build);
/// `branch(true)` builds the first region, and `branch(false)` the second. Returns the outputs.
ValueList add_if(Value condition, const std::function<std::vector<Value>(bool)>& branch);
/// A Loop whose head only tests the carries, of which there must be one at least. Returns the outputs.
ValueList add_loop(ValueList initial, const std::function<Value(ValueList)>& test, const RegionBuilder& body);

/// Gives an If of the current block one more output.
Value add_merge(Node& branching, Value if_true, Value if_false);
/// Gives a Loop of the current block one more carry, which both regions pass on until result_for() says otherwise.
Value add_carry(Node& loop, Value initial);

/// Whether it is an argument of a region, or an output of a node that has regions.
inline bool crosses_regions(Value value) {
  return value->node == nullptr ? value->block->owner != nullptr : !value->node->regions.empty();
}

/// Calls `visit(source)` for each value that such a one may come from.
template <class Visit>
void for_each_source(Value value, const Visit& visit) {
  const Node* node = value->node != nullptr ? value->node : value->block->owner;
  const size_t i = value->index;
  if (node == nullptr) return;
  if (node->is(kIf)) {
    for (const Block* branch : node->regions) visit(branch->results[i]);
  } else if (node->is(kCall)) {
    if (value->node != nullptr) visit(node->regions[0]->results[i]);
    if (value->block == node->regions[0]) visit(node->inputs[i]);
  } else if (value->node == nullptr && value->block == &head_of(*node)) {
    visit(node->inputs[i]);
    visit(body_of(*node).results[i]);
  } else {
    visit(head_of(*node).results[i + 1]);
  }
}

/// By value: whether it is computed from an argument of the graph for which `is_source` holds, by way of values for
/// which `carries` holds.
std::vector<bool> computed_from(const Graph& graph, const std::function<bool(Value)>& is_source,
                                const std::function<bool(Value)>& carries);

}  // namespace backflow
