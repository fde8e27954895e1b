#include "passes/types.h"

#include <algorithm>

#include "graph/places.h"
#include "ops/regions.h"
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

}  // namespace

Types::Types(const Graph& graph, std::vector<Type> arguments) : graph_(graph), arguments_(std::move(arguments)) {
  infer_all();
}

void Types::infer_all() {
  entries_.assign(graph_.value_count(), {});
  for (const Value argument : graph_.top().arguments) {
    assume(argument, argument->index < std::ssize(arguments_) ? arguments_[argument->index] : Type::missing());
  }
  infer(graph_.top());
}

Types::Entry& Types::entry(Value value) {
  if (value->id >= std::ssize(entries_)) entries_.resize(graph_.value_count());
  return entries_[value->id];
}

const Tensor* Types::constant(Value value) const {
  const Type& type = (*this)[value];
  return type.value && !type.partial ? &*type.value : nullptr;
}

bool Types::cannot_fail(const Node& node) const {
  // Float arithmetic gives infinities where integer arithmetic fails.
  const bool is_float_arithmetic = node.primitive->has(kElementwise) && is_float((*this)[node.output()].dtype);
  return is_static(node) && (!node.primitive->has(kFallible) || is_float_arithmetic);
}

void Types::infer(const Block& block) {
  for (const Node* node : block.nodes) {
    if (node->is(kIf)) {
      infer_if(*node);
    } else if (node->is(kLoop)) {
      infer_loop(*node);
    } else {
      infer(*node);
    }
  }
}

void Types::infer_if(const Node& node) {
  for (const Value output : node.outputs) assume(output, {});
  const Tensor* known = constant(node.inputs[0]);
  const bool is_decided = known != nullptr && known->dtype() == DType::kBool && known->size() == 1;
  for (size_t side = 0; side < 2; ++side) {
    const Block& branch = *node.regions[side];
    infer(branch);
    if (is_decided && known->item<bool>() != (side == 0)) continue;
    for (size_t i = 0; i < node.outputs.size(); ++i) widen(entry(node.outputs[i]).type, (*this)[branch.results[i]]);
  }
}

// The carries keep their types from earlier visits, so an inner loop that has settled costs one walk, not a new fixed
// point, for each walk of the outer one.
void Types::infer_loop(const Node& node) {
  const Block& head = head_of(node);
  const Block& body = body_of(node);
  const auto feed = [&](const Values& sources) {
    bool changed = false;
    for (size_t i = 0; i < sources.size(); ++i)
      changed |= widen(entry(head.arguments[i]).type, Type((*this)[sources[i]]));
    return changed;
  };
  feed(node.inputs);
  do {
    infer(head);
    for (size_t i = 0; i < node.inputs.size(); ++i) assume(body.arguments[i], (*this)[head.results[i + 1]]);
    infer(body);
  } while (feed(body.results));
  for (size_t i = 0; i < node.inputs.size(); ++i) assume(node.outputs[i], (*this)[head.results[i + 1]]);
}

void Types::infer(const Node& node) {
  stop_if_cancelled();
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
  for (size_t i = 0; i < outputs_.size(); ++i) entry(node.outputs[i]) = {std::move(outputs_[i]), is_settled, refusal};
}

const Error* Types::refusal(const Node& node) const {
  return node.outputs.empty() ? nullptr : entries_[node.output()->id].refusal.get();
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
  Inference inference(node.args(), inputs_, outputs_);
  const bool are_static = !any_input([](const Type* type) { return !type->is_static(); });
  apply_to(inference, node, are_static);
  bool is_settled = inference.complete() && are_static;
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
  if (!std::all_of(outputs_.begin(), outputs_.end(), is_worth_it)) return;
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
