#include "exec/small/ownership.h"

#include <algorithm>

#include "exec/small/form.h"
#include "ops/primitives.h"
#include "ops/regions.h"

namespace backflow::small {
namespace {

bool lie_in_opposite_branches(const Block* a, const Block* b) {
  for (; a != b && a->owner != nullptr; a = enclosing(a)) {
    for (const Block* other = b; other->owner != nullptr; other = enclosing(other)) {
      if (a->owner == other->owner) return a != other && a->owner->is(kIf);
    }
  }
  return false;
}

}  // namespace

Ownership::Ownership(std::span<const Node* const> nodes, std::span<const Value> outputs, const Types& types)
    : types_(types) {
  for (const Node* node : nodes) add(*node);
  for (const Value& output : outputs) uses_[output->id].push_back({&output, output->block, count_++, true});
}

void Ownership::add(const Node& node) {
  const auto add_all = [&](const Values& values, const Block* block, bool may_keep_address, Value view = {}) {
    for (const Value& value : values) {
      if (Form::of(types_[value]).is_array())
        uses_[value->id].push_back({&value, block, count_++, may_keep_address, view});
    }
  };
  const Primitive& primitive = *node.primitive;
  const bool passes_on = primitive.has(kView) || primitive.has(kPassesOn) || primitive.apply != nullptr;
  add_all(node.inputs, node.output()->block, node.is(kLoop) || (passes_on && !node.is(kPush)),
          primitive.has(kView) ? node.output() : Value());
  for (const Block* region : node.regions) {
    for (const Node* inner : region->nodes) add(*inner);
    add_all(region->results, region, true);
  }
}

bool Ownership::is_over(const Use& use, const Use& last) const {
  if (lie_in_opposite_branches(use.block, last.block)) return true;
  if (use.order > last.order || (use.may_keep_address && !use.view)) return false;
  const auto entry = use.view ? uses_.find(use.view->id) : uses_.end();
  return entry == uses_.end() ||
         std::ranges::all_of(entry->second, [&](const Use& further) { return is_over(further, last); });
}

bool Ownership::may_take(const Value& use) const {
  const auto entry = uses_.find(use->id);
  if (entry == uses_.end()) return false;
  const std::vector<Use>& uses = entry->second;
  const auto own = std::ranges::find(uses, &use, &Use::place);
  for (const Block* block = own->block; block != use->block; block = enclosing(block)) {
    if (block->owner->is(kLoop)) return false;
  }
  return std::ranges::all_of(uses, [&](const Use& other) { return &other == &*own || is_over(other, *own); });
}

}  // namespace backflow::small
