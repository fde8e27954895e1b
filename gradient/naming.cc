#include "gradient/naming.h"

#include <algorithm>
#include <memory_resource>

#include "controlflow/regions.h"
#include "ops/primitives.h"
#include "ops/registry.h"

namespace backflow {
namespace {

using Role = BackwardPass::Role;
using Operators = std::vector<Operator>;

// It takes its name, line and scope from the node that it serves, if any.
Operator& add_primitive(Operators& ops, const Primitive& primitive, const Node* served) {
  Operator& op = ops.emplace_back();
  op.type = primitive.name;
  op.domain = kPrimitiveDomain;
  op.is_gradient = true;
  if (served != nullptr && served->origin != nullptr) {
    op.name = served->origin->name;
    op.line = served->origin->line;
    op.scope = served->scope->path();
  }
  return op;
}

class Namer {
 public:
  Namer(Lifted& lifted, const BackwardPass& pass)
      : lifted_(lifted), pass_(pass), names_(lifted.graph.value_count()), edits_(pass.forward_block_count) {
    // Plain values are numbered, under a prefix that makes a look-up needless.
    size_t underscores = 0;
    for (int i = 0; i < lifted.names.size(); ++i) {
      const std::string_view name = lifted.names[i];
      const size_t run = name.find_first_not_of('_');
      if (run != std::string_view::npos && name[run] == 't') underscores = std::max(underscores, run);
    }
    prefix_ = std::string(underscores + 1, '_') + 't';
  }

  std::vector<std::string> append_to(Net& net) {
    std::vector<std::string> gradients;
    for (const Value result : pass_.block->results) {
      const Node& node = *result->node;
      names_[result->id] = lifted_.names.fresh(std::string(node.inputs[1]->name) + "_grad");
      hand_down(result, node.inputs[0], *pass_.block);
      gradients.emplace_back(names_[result->id]);
    }
    for (const BackwardPass::Recording& recording : pass_.recordings) {
      names_[recording.tape->id] = lifted_.names.fresh("tape");
    }
    for (const BackwardPass::Recording& recording : pass_.recordings) add_recording(recording);
    Operators backward;
    emit_block(*pass_.block, backward);

    for (size_t block = edits_.size(); block-- > 1;) apply(edits_[block], const_cast<Net*>(lifted_.nets[block]), {});
    apply(edits_[0], &net, std::move(backward));
    return gradients;
  }

 private:
  // What a forward net gains.
  struct Edit {
    std::vector<std::pair<int, Operator>> inserted;  // each after the operator of that index
    Operators appended;
  };

  bool is_forward(Value value) const { return value->block->id < pass_.forward_block_count; }

  std::string_view numbered_name() {
    const std::string number = std::to_string(numbered_count_++);
    char* text = static_cast<char*>(text_.allocate(prefix_.size() + number.size(), 1));
    number.copy(text + prefix_.copy(text, prefix_.size()), number.size());
    return {text, prefix_.size() + number.size()};
  }

  std::string_view suffixed(Value value, std::string_view suffix) {
    return lifted_.names.fresh(scratch_.assign(value->name).append(suffix));
  }

  // The name under which a backward value is written.
  std::string_view own_name(Value value) {
    std::string_view& name = names_[value->id];
    if (!name.empty()) return name;
    const Role& role = pass_.roles[value->id];
    switch (role.kind) {
      case Role::kGradient:
        return name = suffixed(role.of, "_grad");
      case Role::kPart:
        return name = suffixed(role.of, autosplit_name("_grad", role.part));
      case Role::kCopy:
        return name = suffixed(role.of, "_saved");
      case Role::kNone:
        break;
    }
    return name = numbered_name();
  }

  // Lets `source` be written straight into the blob of `target`, where that saves a copy.
  void hand_down(Value target, Value source, const Block& block) {
    if (source->block == &block && names_[source->id].empty() && source.made_by(kAbsent) == nullptr) {
      names_[source->id] = own_name(target);
    }
  }

  // A blob that holds a forward value from its definition to the end of its net. The inner values of a lowering have
  // none, so they are computed again at that end; the plan merges the two.
  std::string_view kept_name(Value value) {
    if (!names_[value->id].empty()) return names_[value->id];
    Edit& edit = edits_[value->block->id];
    if (value->name.empty()) {
      std::vector<std::string> inputs;
      for (const Value input : value->node->inputs) inputs.emplace_back(kept_name(input));
      Operator& op = add_primitive(edit.appended, *value->node->primitive, value->node);
      op.inputs = std::move(inputs);
      op.arguments = value->node->arguments;
      for (const Value output : value->node->outputs) {
        op.outputs.emplace_back(names_[output->id] = numbered_name());
      }
      return names_[value->id];
    }
    const Lifted::Home home = lifted_.homes[value->id];
    if (!home.overwritten) return names_[value->id] = value->name;
    names_[value->id] = suffixed(value, "_saved");
    insert(edit, home.after, kAlias, {std::string(value->name)}, names_[value->id]);
    return names_[value->id];
  }

  static void insert(Edit& edit, int after, const Primitive& primitive, std::vector<std::string> inputs,
                     std::string_view output) {
    Operator op{.type = std::string(primitive.name),
                .inputs = std::move(inputs),
                .outputs = {std::string(output)},
                .domain = std::string(kPrimitiveDomain),
                .is_gradient = true};
    edit.inserted.emplace_back(after, std::move(op));
  }

  void add_recording(const BackwardPass::Recording& recording) {
    const std::string_view tape = names_[recording.tape->id];
    const int around = recording.tape->block->id;
    const Operator* construct = recording.region->owner->origin;
    const int index = static_cast<int>(construct - lifted_.nets[around]->operators.data());
    insert(edits_[around], index - 1, kNewTape, {}, tape);

    std::vector<std::string> inputs{std::string(tape)};
    for (const Value field : recording.fields) inputs.emplace_back(kept_name(field));
    Operator& push = add_primitive(edits_[recording.region->id].appended, kPush, recording.region->owner);
    push.inputs = std::move(inputs);
    push.outputs.emplace_back(tape);
  }

  // The name under which a value is read. Absent gradients are made where they are needed.
  std::string_view read_name(Value value, Operators& ops) {
    if (is_forward(value)) return kept_name(value);
    if (value.made_by(kAbsent) == nullptr) return own_name(value);
    const std::string_view name = numbered_name();
    add_primitive(ops, kAbsent, nullptr).outputs.emplace_back(name);
    return name;
  }

  void copy(Value source, std::string_view target, Operators& ops) {
    if (source.made_by(kAbsent) != nullptr) {
      add_primitive(ops, kAbsent, nullptr).outputs.emplace_back(target);
    } else {
      copy(read_name(source, ops), target, ops);
    }
  }

  static void copy(std::string_view source, std::string_view target, Operators& ops) {
    if (source == target) return;
    Operator& op = add_primitive(ops, kAlias, nullptr);
    op.inputs.emplace_back(source);
    op.outputs.emplace_back(target);
  }

  void emit_block(const Block& block, Operators& ops) {
    ops.reserve(block.nodes.size() + block.results.size());
    for (const Node* node : block.nodes) {
      if (node->is(kIf)) {
        emit_if(*node, ops);
      } else if (node->is(kLoop)) {
        emit_loop(*node, ops);
      } else if (!node->is(kAbsent)) {
        std::vector<std::string> inputs;
        inputs.reserve(node->inputs.size());
        for (const Value input : node->inputs) inputs.emplace_back(read_name(input, ops));
        Operator& op = add_primitive(ops, *node->primitive, node);
        op.inputs = std::move(inputs);
        op.arguments = node->arguments;
        op.outputs.reserve(node->outputs.size());
        for (const Value output : node->outputs) op.outputs.emplace_back(own_name(output));
      }
    }
  }

  void add_construct(const Node& node, std::string_view condition, std::array<Net, 2> subnets, Operators& ops) {
    const bool is_if = node.is(kIf);
    Operator& op = ops.emplace_back();
    op.type = is_if ? "If" : "While";
    op.name = node.origin->name;
    op.scope = node.scope->path();
    op.is_gradient = true;
    op.inputs.emplace_back(condition);
    for (const Value output : node.outputs) op.outputs.emplace_back(own_name(output));
    op.arguments.reserve(2);
    op.arguments.emplace_back(is_if ? "then_net" : "cond_net", std::move(subnets[0]));
    op.arguments.emplace_back(is_if ? "else_net" : "loop_net", std::move(subnets[1]));
  }

  void emit_if(const Node& node, Operators& ops) {
    std::array<Net, 2> branches;
    for (size_t side = 0; side < 2; ++side) {
      const Block& branch = *node.regions[side];
      for (size_t i = 0; i < node.outputs.size(); ++i) hand_down(node.outputs[i], branch.results[i], branch);
      emit_block(branch, branches[side].operators);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        copy(branch.results[i], own_name(node.outputs[i]), branches[side].operators);
      }
    }
    add_construct(node, read_name(node.inputs[0], ops), std::move(branches), ops);
  }

  // A carry has one name: before, inside and after the loop.
  void emit_loop(const Node& node, Operators& ops) {
    const size_t count = node.outputs.size();
    for (size_t i = 0; i < count; ++i) copy(node.inputs[i], own_name(node.outputs[i]), ops);
    std::array<Net, 2> subnets;
    for (size_t side = 0; side < 2; ++side) {
      const Block& region = *node.regions[side];
      Operators& inner = subnets[side].operators;
      for (size_t i = 0; i < count; ++i) names_[region.arguments[i]->id] = own_name(node.outputs[i]);
      emit_block(region, inner);
      // The carries change all at once, so one that moves to another's place goes by way of a third blob.
      const ValueList results = ValueList(region.results).last(count);
      std::vector<std::string_view> detours(count);
      for (size_t i = 0; i < count; ++i) {
        if (results[i]->node == nullptr && results[i]->block == &region && results[i] != region.arguments[i]) {
          copy(results[i], detours[i] = numbered_name(), inner);
        }
      }
      for (size_t i = 0; i < count; ++i) {
        const std::string_view carry = own_name(node.outputs[i]);
        detours[i].empty() ? copy(results[i], carry, inner) : copy(detours[i], carry, inner);
      }
    }
    add_construct(node, own_name(head_of(node).results[0]), std::move(subnets), ops);
  }

  static void apply(Edit& edit, Net* net, Operators last) {
    if (edit.inserted.empty() && edit.appended.empty() && last.empty()) return;
    std::vector<std::pair<int, Operator*>> order;
    order.reserve(edit.inserted.size());
    for (auto& [after, op] : edit.inserted) order.emplace_back(after, &op);
    std::sort(order.begin(), order.end());
    Operators merged;
    merged.reserve(net->operators.size() + order.size() + edit.appended.size() + last.size());
    auto next = order.begin();
    for (int index = -1; index < std::ssize(net->operators); ++index) {
      if (index >= 0) merged.push_back(std::move(net->operators[index]));
      for (; next != order.end() && next->first == index; ++next) merged.push_back(std::move(*next->second));
    }
    for (Operators* ops : {&edit.appended, &last}) std::move(ops->begin(), ops->end(), std::back_inserter(merged));
    net->operators = std::move(merged);
  }

  Lifted& lifted_;
  const BackwardPass& pass_;
  std::vector<std::string_view> names_;  // by value
  std::vector<Edit> edits_;              // by forward block
  std::pmr::monotonic_buffer_resource text_;
  std::string prefix_;
  std::string scratch_;
  int numbered_count_ = 0;
};

}  // namespace

std::string autosplit_name(std::string_view gradient, int part) {
  return std::string(gradient) + "_autosplit_" + std::to_string(part);
}

std::vector<std::string> append_backward(Net& net, Lifted& lifted, const BackwardPass& pass) {
  return Namer(lifted, pass).append_to(net);
}

}  // namespace backflow
