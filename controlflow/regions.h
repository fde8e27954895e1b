// The two primitives that hold regions.
#pragma once

#include "graph/primitive.h"

namespace backflow {

/// If(condition) runs region 0 or region 1, and gives its results. Regions take no arguments.
extern const Primitive kIf;

/// Loop(carries...) runs its head, then for as long as the head's first result holds its body and its head again.
/// Each region takes the carries and gives them back. The outputs are what the head gave last.
/// Run backwards, head (body head)* is the same pattern, so the form is closed under differentiation.
extern const Primitive kLoop;

inline Block& head_of(const Node& loop) { return *loop.regions[0]; }
inline Block& body_of(const Node& loop) { return *loop.regions[1]; }

/// Calls `visit(source)` for each value that a block argument, or an output of an If or a Loop, may come from.
template <class Visit>
void for_each_source(Value value, const Visit& visit) {
  const Node* node = value->node != nullptr ? value->node : value->block->owner;
  const size_t i = value->index;
  if (node == nullptr) return;
  if (node->is(kIf)) {
    for (const Block* branch : node->regions) visit(branch->results[i]);
  } else if (value->node == nullptr && value->block == &head_of(*node)) {
    visit(node->inputs[i]);
    visit(body_of(*node).results[i]);
  } else {
    visit(head_of(*node).results[i + 1]);
  }
}

}  // namespace backflow
