#include "exec/small/ownership.h"

#include <algorithm>

#include "exec/small/form.h"
#include "ops/primitives.h"
#include "ops/regions.h"

namespace backflow::small {
namespace {

const Block* parent_of(const Block* block) { return block->owner == nullptr ? nullptr : block->owner->output()->block; }

bool lie_in_opposite_branches(const Block* a, const Block* b, const Block* top) {
  for (; a != top; a = parent_of(a)) {
    for (const Block* other = b; other != top; other = parent_of(other)) {
      if (a->owner == other->owner) return a != other && a->owner->is(kIf);
    }
  }
  return false;
}

}  // namespace

Ownership::Ownership(std::span<const Node* const> nodes, std::span<const Value> outputs, const Types& types)
    : types_(types) {
  for (const Node* node : nodes) add(*node);
  for (const Value& output : outputs) uses_[output->id].push_back({&output, output->block, true});
}

void Ownership::add(const Node& node) {
  const auto add_all = [&](const Values& values, const Block* block, bool may_keep_address) {
    for (const Value& value : values) {
      if (Form::of(types_[value]).is_array()) uses_[value->id].push_back({&value, block, may_keep_address});
    }
  };
  const Primitive& primitive = *node.primitive;
  const bool passes_on = primitive.has(kView) || primitive.has(kPassesOn) || primitive.apply != nullptr;
  add_all(node.inputs, node.output()->block, node.is(kLoop) || (passes_on && !node.is(kPush)));
  for (const Block* region : node.regions) {
    for (const Node* inner : region->nodes) add(*inner);
    add_all(region->results, region, true);
  }
}

bool Ownership::may_take(const Value& use) const {
  const auto entry = uses_.find(use->id);
  if (entry == uses_.end()) return false;
  const std::vector<Use>& uses = entry->second;
  const auto own = std::ranges::find(uses, &use, &Use::place);
  for (const Block* block = own->block; block != use->block; block = parent_of(block)) {
    if (block->owner->is(kLoop)) return false;
  }
  return std::ranges::all_of(uses, [&](const Use& other) {
    const bool is_done = &other < &*own && !other.may_keep_address;
    return &other == &*own || is_done || lie_in_opposite_branches(other.block, own->block, use->block);
  });
}

}  // namespace backflow::small
