#include "passes/types.h"

#include <algorithm>

#include "controlflow/lift.h"
#include "controlflow/map.h"
#include "graph/places.h"
#include "ops/regions.h"
#include "ops/type_rules.h"
#include "passes/batching/spread.h"
#include "passes/fused.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// Enough for shapes, bounds and counters. Folding more would only move memory from the step into the plan.
constexpr int64_t kLargestFolded = 64;

// Rules refuse with fail(). What a tensor or a shape throws at one was no decision of its own. If all was known, the
// same error comes when the node runs. If not, nothing would ever show it.
void apply_to(Inference& inference, const Node& node, bool are_static) try {
  node.primitive->infer(inference);
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kMisuse || (are_static && inference.complete())) throw;
  const auto blame = [&] {
    fail(Error::Kind::kInternal, "this is a bug in Backflow, in the type rule of {}: {}", node.primitive->name,
         error.what());
  };
  node.origin == nullptr ? blame() : at_operator(*node.origin, blame);
}

void infer_map(Args args, std::span<const Type* const> inputs, std::span<Type> outputs) {
  const MapSettings settings = MapSettings::of(args);
  std::vector<Type> given(inputs.size());
  std::ranges::transform(inputs, given.begin(), [](const Type* type) { return *type; });
  const int64_t count = count_rows(given, settings);
  const Lifted row(row_function(args), row_inputs(args), row_function(args).outputs);
  const Types types(row.graph, row_types(std::move(given), settings));
  for (size_t i = 0; i < outputs.size(); ++i) {
    Type type = types[row.graph.top().results[i]];
    type.value.reset();
    if (type.is_tensor() && !settings.is_summed[i]) type.shape = Shape{count} + type.shape;
    if (type.kind != Type::Kind::kTape) outputs[i] = std::move(type);
  }
}

// Tapes count as the same only if they share their fields, which takes no walk through nested ones.
bool is_same_type(const Type& a, const Type& b) {
  return a.kind == b.kind && a.partial == b.partial && a.dtype == b.dtype && a.shape == b.shape &&
         a.fields == b.fields && a.value == b.value;
}

}  // namespace

// Goes through the graph in order, and round each loop until its carries settle. When it comes by a second time, it
// skips every node whose inputs have not changed, and every region that reads nothing that has. So nested loops cost
// about what their nodes would in a row.
class Types::Walk {
 public:
  explicit Walk(Types& types)
      : types_(types), values_(types.graph_.value_count()), blocks_(types.graph_.block_count()) {}

  void visit(const Block& block) {
    Visits& visits = blocks_[block.id];
    const bool is_first = visits.left_at < 0;
    visits.reads_change = false;
    for (const Node* node : block.nodes) {
      if (is_first) {
        note_reads(node->inputs, block);
        for (const Block* region : node->regions) blocks_[region->id].parent = &block;
      } else if (!is_stale(*node, visits.left_at)) {
        continue;
      }
      if (node->is(kIf)) {
        visit_if(*node);
      } else if (node->is(kLoop)) {
        visit_loop(*node);
      } else {
        types_.work_out(*node);
        for (const Value output : node->outputs) set(output, std::move(types_.outputs_[output->index]), is_first);
      }
    }
    if (is_first) note_reads(block.results, block);
    visits.left_at = clock_;
  }

 private:
  struct History {
    int64_t changed_at = 0;
    int first_capture = -1;
  };
  // An inner block that reads a value.
  struct Capture {
    const Block* block;
    int next;
  };
  struct Visits {
    const Block* parent = nullptr;
    int64_t left_at = -1;
    bool reads_change = false;  // Since then, it or a block inside it has something new to read from outside.
  };

  void note_reads(const Values& values, const Block& block) {
    for (const Value value : values) {
      int& first = values_[value->id].first_capture;
      if (value->block == &block || (first >= 0 && captures_[first].block == &block)) continue;
      captures_.push_back({&block, first});
      first = static_cast<int>(captures_.size()) - 1;
    }
  }

  void note_change(Value value) {
    values_[value->id].changed_at = ++clock_;
    for (int i = values_[value->id].first_capture; i >= 0; i = captures_[i].next) {
      const Block* block = captures_[i].block;
      while (block != value->block && !std::exchange(blocks_[block->id].reads_change, true)) {
        block = blocks_[block->id].parent;
      }
    }
  }

  void set(Value value, Type&& type, bool is_first = false) {
    Type& present = types_.entry(value).type;
    if (!is_first && is_same_type(present, type)) return;
    present = std::move(type);
    note_change(value);
  }

  bool is_stale(const Node& node, int64_t since) const {
    return std::ranges::any_of(node.inputs, [&](Value input) { return values_[input->id].changed_at > since; }) ||
           std::ranges::any_of(node.regions, [&](const Block* region) { return blocks_[region->id].reads_change; });
  }

  void visit_if(const Node& node) {
    for (const Block* branch : node.regions) visit(*branch);
    const Tensor* known = types_.constant(node.inputs[0]);
    const bool is_decided = known != nullptr && known->dtype() == DType::kBool && known->size() == 1;
    for (const Value output : node.outputs) {
      Type merged;
      for (size_t side = 0; side < 2; ++side) {
        if (is_decided && known->item<bool>() != (side == 0)) continue;
        widen(merged, types_[node.regions[side]->results[output->index]]);
      }
      set(output, std::move(merged));
    }
  }

  // The carries keep their types from earlier visits, so they only ever widen.
  void visit_loop(const Node& node) {
    const Block& head = head_of(node);
    const Block& body = body_of(node);
    const auto feed = [&](const Values& sources) {
      const int64_t before = clock_;
      for (const Value carry : head.arguments) {
        const Value source = sources[carry->index];
        if (widen(types_.entry(carry).type, types_[source])) note_change(carry);
      }
      return clock_ > before;
    };
    const auto pass_on = [&](const Values& targets) {
      for (const Value target : targets) set(target, Type(types_[head.results[target->index + 1]]));
    };
    feed(node.inputs);
    do {
      visit(head);
      pass_on(body.arguments);
      visit(body);
    } while (feed(body.results));
    pass_on(node.outputs);
  }

  Types& types_;
  std::vector<History> values_;
  std::vector<Visits> blocks_;
  std::vector<Capture> captures_;
  int64_t clock_ = 0;
};

Types::Types(const Graph& graph, std::vector<Type> arguments) : graph_(graph), arguments_(std::move(arguments)) {
  infer_all();
}

void Types::infer_all() {
  grow();
  // All other entries are written before they are read.
  for_each_node(graph_.top(), [&](const Node& node) {
    if (!node.is(kIf) && !node.is(kLoop)) return;
    for (const Value output : node.outputs) entry(output) = {};
    for (const Value carry : head_of(node).arguments) entry(carry) = {};
  });
  for (const Value argument : graph_.top().arguments) {
    assume(argument, argument->index < std::ssize(arguments_) ? arguments_[argument->index] : Type::missing());
  }
  Walk(*this).visit(graph_.top());
}

void Types::grow() {
  while (pages_.size() * kPageSize < size_t(graph_.value_count())) pages_.push_back(std::make_unique<Page>());
}

Types::Entry& Types::entry(Value value) {
  if (value->id / kPageSize >= pages_.size()) grow();
  return (*pages_[value->id / kPageSize])[value->id % kPageSize];
}

const Tensor* Types::constant(Value value) const {
  const Type& type = (*this)[value];
  return type.value && !type.partial ? &*type.value : nullptr;
}

std::optional<double> Types::number(Value value) const {
  const Tensor* known = constant(value);
  return known != nullptr && known->size() == 1 ? std::optional(known->item<double>()) : std::nullopt;
}

bool Types::cannot_fail(const Node& node) const {
  // Float arithmetic gives infinities where integer arithmetic fails.
  const bool is_float_arithmetic = node.primitive->has(kElementwise) && is_float((*this)[node.output()].dtype);
  return is_static(node) && (!node.primitive->has(kFallible) || is_float_arithmetic);
}

void Types::infer(const Node& node) {
  work_out(node);
  for (const Value output : node.outputs) assume(output, std::move(outputs_[output->index]));
}

void Types::work_out(const Node& node) {
  ++rules_applied_;
  stop_if_cancelled();
  grow();  // An input may come from a new branch or loop, which has no types yet.
  inputs_.clear();
  for (const Value input : node.inputs) inputs_.push_back(&(*this)[input]);
  outputs_.assign(node.outputs.size(), Type::any());
  bool is_settled = false;
  std::shared_ptr<const Error> refusal;
  try {
    is_settled = apply_rule(node);
    if (is_settled) fold(node);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kInternal) throw;
    // A kernel that fails on constants fails again if it runs.
    if (!std::exchange(is_settled, false)) refusal = std::make_shared<const Error>(error);
    outputs_.assign(node.outputs.size(), Type::any());
  }
  for (const Value output : node.outputs) {
    entry(output).is_settled = is_settled;
    entry(output).refusal = refusal;
  }
}

const Error* Types::refusal(const Node& node) const {
  return node.outputs.empty() ? nullptr : entry(node.output()).refusal.get();
}

bool Types::apply_rule(const Node& node) {
  const auto any_input = [&](auto test) { return std::any_of(inputs_.begin(), inputs_.end(), test); };
  const bool takes_any_blob = node.primitive->apply != nullptr;
  const bool partial = any_input([](const Type* type) { return type->partial; });
  if (!takes_any_blob && any_input([](const Type* type) { return !type->is_tensor(); })) {
    if (any_input([](const Type* type) { return type->kind == Type::Kind::kNothing; })) {
      outputs_.assign(outputs_.size(), {.partial = partial});
    }
    return false;
  }
  if (node.is(kMap)) {
    infer_map(node.args(), inputs_, outputs_);
    return false;
  }
  Inference inference(node.args(), inputs_, outputs_);
  const bool are_static = !any_input([](const Type* type) { return !type->is_static(); });
  apply_to(inference, node, are_static);
  // Only a plan can run a map, so none is folded.
  bool is_settled = inference.complete() && are_static && !node.is(kMapGradient) && !node.is(kSpreadMap);
  for (Type& type : outputs_) {
    if (!takes_any_blob) type.partial |= partial;
    is_settled &= type.is_static();
    if (type.is_static()) type.shape.size();  // Refuses negative and overflowing dimensions.
  }
  return is_settled;
}

void Types::fold(const Node& node) {
  const auto is_worth_it = [&](const Type& type) {
    return !type.value && (type.shape.size() <= kLargestFolded || node.primitive->has(kView));
  };
  // A fused node has no reference kernel. Its inputs may all be known on a loop's first trip.
  if (node.primitive->reference == never_called || !std::ranges::all_of(outputs_, is_worth_it)) return;
  // Sum skips an absent term, so its value would depend on which are there.
  const auto is_known = [&](const Type* type) {
    return type->value && !(type->partial && node.primitive->apply != nullptr);
  };
  if (!std::all_of(inputs_.begin(), inputs_.end(), is_known)) return;
  std::vector<Blob> inputs;
  inputs.reserve(inputs_.size());
  for (const Type* type : inputs_) inputs.emplace_back(*type->value);
  std::vector<Blob> outputs(outputs_.size());
  evaluator_.evaluate(node, inputs, outputs);
  for (size_t i = 0; i < outputs.size(); ++i) outputs_[i].value = outputs[i].tensor();
}

}  // namespace backflow
