#include "exec/small/flat_tapes.h"

#include <algorithm>
#include <unordered_set>

#include "ops/regions.h"
#include "ops/sequences.h"
#include "passes/fused.h"

namespace backflow::small {
namespace {

// An argument counts as its loop's, since it comes from outside or from another run of the region.
const Block* block_that_keeps(Value value) {
  const Node* owner = value->node == nullptr ? value->block->owner : nullptr;
  return owner == nullptr ? value->block : owner->output()->block;
}

const Block* common_block(const Block* a, const Block* b) {
  if (a == nullptr || a == b) return b;
  const auto depth = [](const Block* block) {
    int count = 0;
    while ((block = enclosing(block)) != nullptr) ++count;
    return count;
  };
  int difference = depth(a) - depth(b);
  for (; difference > 0; --difference) a = enclosing(a);
  for (; difference < 0; ++difference) b = enclosing(b);
  while (a != b) {
    a = enclosing(a);
    b = enclosing(b);
  }
  return a;
}

// The innermost region of a loop around a block, or the top.
const Block* trip_around(const Block* block) {
  while (block->owner != nullptr && !block->owner->is(kLoop)) block = enclosing(block);
  return block;
}

// The loop whose carry starts empty and gains one record from this node on each trip, or null. No version of such a
// tape is pushed onto twice, so a record's place follows from that of the one before.
const Node* loop_filled_by(const Node& push, const Types& types) {
  const Value older = push.inputs[0];
  const Node* loop = older->node == nullptr && older->block == push.output()->block ? older->block->owner : nullptr;
  if (!push.is(kPush) || loop == nullptr || types[older].partial ||
      loop->inputs[older->index].made_by(kNewTape) == nullptr)
    return nullptr;
  const auto hands_on = [&](Block* region) {
    return result_for(*region, older->index) ==
           (region == older->block ? push.output() : region->arguments[older->index]);
  };
  return std::ranges::all_of(loop->regions, hands_on) ? loop : nullptr;
}

template <class Visit>
void for_each_value(const Graph& graph, const Visit& visit) {
  for (const Value argument : graph.top().arguments) visit(argument);
  for_each_node(graph.top(), [&](const Node& node) {
    for (const Value output : node.outputs) visit(output);
    for (const Block* region : node.regions) {
      for (const Value argument : region->arguments) visit(argument);
    }
  });
}

}  // namespace

FlatTapes::FlatTapes(const Graph& graph, const Types& types)
    : graph_(graph), types_(types), groups_(graph), may_be_unset_(graph.value_count()) {
  for_each_value(graph, [&](Value value) {
    if (types[value].kind == Type::Kind::kTape) tapes_[group(value)];
    if (value->node == nullptr ? value->block->owner == nullptr && types[value].partial : value->node->is(kUnset))
      may_be_unset_[group(value)] = true;
  });
  if (tapes_.empty()) return;
  for (auto& [id, tape] : tapes_) {
    for (const int field : groups_.fields(id)) {
      if (Tape* nested = find(field)) nested->holders.push_back(id);
    }
  }
  for_each_node(graph.top(), [&](const Node& node) { survey(node); });
  for_each_node(graph.top(), [&](const Node& node) { check_reader(node); });
  for_each_value(graph, [&](Value value) {
    if (types[value].is_tensor() || types[value].kind == Type::Kind::kAny) expose(group(value));
  });
  for (const Value result : graph.top().results) expose(group(result));
  for (auto& [id, tape] : tapes_) check_fields(id, tape);
}

FlatTapes::Tape* FlatTapes::find(int group) {
  const auto entry = tapes_.find(group);
  return entry == tapes_.end() ? nullptr : &entry->second;
}

const RecordLayout* FlatTapes::layout(Value value) const {
  if (types_[value].is_tensor()) return nullptr;
  const auto entry = tapes_.find(group(value));
  return entry != tapes_.end() && entry->second.is_flat ? &entry->second.layout : nullptr;
}

bool FlatTapes::can_hold(Value value) const {
  const Type& type = types_[value];
  return type.is_static() || type.kind == Type::Kind::kNothing || layout(value) != nullptr;
}

void FlatTapes::add_record(const Node& node, const std::vector<Type>& fields) {
  const Value tape = node.output();
  Tape* entry = find(group(tape));
  if (entry == nullptr) return;
  if (!node.is(kPop)) entry->makers.push_back(&node);
  std::vector<RecordLayout::Field>& known = entry->layout.fields;
  if (!std::exchange(entry->has_fields, true)) known.resize(fields.size());
  if (known.size() != fields.size()) return expose(group(tape));
  for (size_t i = 0; i < fields.size(); ++i) {
    // A nested tape's own fields are its group's business.
    const bool is_tape = fields[i].kind == Type::Kind::kTape;
    widen(known[i].type, is_tape ? Type{.kind = Type::Kind::kTape, .partial = fields[i].partial} : fields[i]);
  }
}

void FlatTapes::survey(const Node& node) {
  if (node.is(kPush) || node.is(kPop)) {
    std::vector<Type> fields;
    for (const Value field : ValueList(node.is(kPush) ? node.inputs : node.outputs).subspan(1)) {
      fields.push_back(node.is(kPush) ? types_[field] : Type());
    }
    add_record(node, fields);
  } else if (node.is(kTapeSplit) && types_[node.output()].fields != nullptr) {
    add_record(node, *types_[node.output()].fields);
  } else if (Tape* sum = node.is(kSum) ? find(group(node.output())) : nullptr) {
    sum->is_summed = true;
  }
}

void FlatTapes::check_reader(const Node& node) {
  if (!node.regions.empty() || node.primitive->has(kAddsUp) || node.is(kNewTape) || node.is(kPush) || node.is(kPop) ||
      node.is(kNotEmpty) || node.is(kIsPresent) || node.is(kAbsent) || node.is(kUnset)) {
    return;
  }
  Value understood;
  if (node.is(kTapeSplit) || node.is(kTapeJoin)) {
    const Type& count = types_[node.inputs[1]];
    const bool stacks_rows =
        SequenceSettings::of(node.args()).axis == 0 && count.is_static(DType::kInt64) && count.shape.rank() == 0;
    if (stacks_rows) understood = node.is(kTapeSplit) ? node.output() : node.inputs[0];
  } else if (node.is(kTapeLength)) {
    // It walks the whole list, which only the loop that has just made that can pay for.
    const Value tape = node.inputs[0];
    if (tape.made_by(kLoop) != nullptr && tape->block == node.output()->block) understood = tape;
  } else if (node.is(kStackRecords)) {
    understood = node.inputs[0];
  }
  if (const Tape* tape = understood ? find(group(understood)) : nullptr; tape != nullptr && !node.is(kTapeLength)) {
    const auto& fields = tape->layout.fields;
    const bool fits = fields.size() == (node.is(kStackRecords) ? node.outputs.size() : 1) &&
                      std::ranges::all_of(fields, [](const auto& field) { return field.type.is_tensor(); });
    if (!fits) understood = {};
  }
  for (const Values* values : {&node.inputs, &node.outputs}) {
    for (const Value& value : *values) {
      const bool is_the_tape = value == understood && &value == values->data();
      if (!is_the_tape && !types_[value].is_tensor()) expose(group(value));
    }
  }
}

void FlatTapes::check_fields(int group, Tape& tape) {
  if (groups_.is_unruly(group)) expose(group);
  RecordLayout& layout = tape.layout;
  for (size_t i = 0; i < layout.fields.size(); ++i) {
    RecordLayout::Field& field = layout.fields[i];
    if (field.type.kind == Type::Kind::kTape) {
      const Tape* nested = i < groups_.fields(group).size() ? find(groups_.fields(group)[i]) : nullptr;
      if (nested == nullptr || !nested->is_flat) return give_up(group);
      field.nested = &nested->layout;
    } else if (field.type.kind != Type::Kind::kNothing &&
               (!field.type.is_static() || Form::of(field.type).is_large())) {
      return give_up(group);
    }
    layout.has_arrays |= Form::of(field.type).is_array();
  }
}

void FlatTapes::lay_out(RecordLayout& layout, bool may_use_blocks) {
  constexpr int64_t kLargestInBlocks = 256;
  std::vector<RecordLayout::Field*> order;
  int64_t bytes = 0;
  for (RecordLayout::Field& field : layout.fields) {
    order.push_back(&field);
    bytes += Form::of(field.type).bytes() + (field.type.partial ? 1 : 0);
  }
  layout.is_in_blocks = may_use_blocks && bytes <= kLargestInBlocks;
  // The widest first, so that all are aligned without gaps.
  std::ranges::sort(order, {}, [](const auto* field) { return std::pair(-Form::of(field->type).stride(), field); });
  layout.bytes = layout.is_in_blocks ? 0 : RecordLayout::kLinkBytes;
  for (RecordLayout::Field* field : order)
    field->offset = std::exchange(layout.bytes, layout.bytes + Form::of(field->type).bytes());
  for (RecordLayout::Field* field : order) field->state_offset = field->type.partial ? layout.bytes++ : 0;
  layout.bytes = std::max<int64_t>((layout.bytes + 7) / 8, 1) * 8;
}

// A flat record cannot hold an ordinary tape. An ordinary record can hold a flat one, unless records are added up.
void FlatTapes::give_up(int group) {
  Tape* tape = find(group);
  if (tape == nullptr || !std::exchange(tape->is_flat, false)) return;
  if (tape->is_summed) expose(group);
  for (const int holder : tape->holders) give_up(holder);
}

void FlatTapes::expose(int group) {
  for (std::vector<int> pending{group}; !pending.empty();) {
    const int id = pending.back();
    pending.pop_back();
    Tape* tape = find(id);
    if (tape == nullptr || std::exchange(tape->is_exposed, true)) continue;
    give_up(id);
    pending.insert(pending.end(), groups_.fields(id).begin(), groups_.fields(id).end());
  }
}

void FlatTapes::settle() {
  if (tapes_.empty()) return;
  std::unordered_map<int, const Block*> homes;
  std::vector<int> order;
  for_each_value(graph_, [&](Value value) {
    if (types_[value].is_tensor() || find(group(value)) == nullptr) return;
    const Block*& home = homes[group(value)];
    if (home == nullptr) order.push_back(group(value));
    home = common_block(home, block_that_keeps(value));
  });
  // A tape lives as long as any that holds it.
  for (std::vector<int> pending = order; !pending.empty();) {
    const int holder = pending.back();
    pending.pop_back();
    for (const int field : groups_.fields(holder)) {
      if (find(field) == nullptr) continue;
      const Block* wider = common_block(homes[field], homes[holder]);
      if (std::exchange(homes[field], wider) != wider) pending.push_back(field);
    }
  }
  for (const int id : order) {
    Tape& tape = *find(id);
    if (!tape.is_flat) continue;
    const Block* home = trip_around(homes[id]);
    // A loop that ran again and again would take a block each time, for however few trips.
    const Node* loop = tape.makers.size() == 1 && !is_summed(id) ? loop_filled_by(*tape.makers[0], types_) : nullptr;
    lay_out(tape.layout, loop != nullptr && trip_around(loop->output()->block) == home);
    tape.layout.arena = arenas_.try_emplace({home, tape.layout.is_in_blocks}, arena_count()).first->second;
  }
}

// Sum makes records of it, or of a tape that holds it.
bool FlatTapes::is_summed(int group) {
  std::unordered_set<int> seen{group};
  for (std::vector<int> pending{group}; !pending.empty();) {
    const Tape& tape = *find(pending.back());
    pending.pop_back();
    if (tape.is_summed) return true;
    std::ranges::copy_if(tape.holders, std::back_inserter(pending),
                         [&](int holder) { return seen.insert(holder).second; });
  }
  return false;
}

std::vector<int> FlatTapes::arenas_of(const Block& region) const {
  std::vector<int> found;
  for (const bool is_in_blocks : {false, true}) {
    const auto entry = arenas_.find({&region, is_in_blocks});
    if (entry != arenas_.end() && region.owner != nullptr) found.push_back(entry->second);
  }
  return found;
}

}  // namespace backflow::small
