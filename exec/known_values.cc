#include "exec/known_values.h"

#include <algorithm>

#include "ops/regions.h"

namespace backflow {
namespace {

bool has_dynamic_node(const Graph& graph, const Types& types) {
  bool found = false;
  for_each_node(graph.top(),
                [&](const Node& node) { found |= node.primitive->reference != nullptr && !types.is_static(node); });
  return found;
}

// PyTorch's default exporter writes the numbers of a formula as initializers, and passes match formulas by their
// numbers.
bool is_coefficient(const Type& type) { return type.value && is_float(type.dtype) && type.shape.rank() == 0; }

// A tape may hold known values.
bool is_told(const Type& type) { return type.value || type.kind == Type::Kind::kTape; }

void add_values_read(const Node& node, const Types& types, std::vector<Value>& read) {
  if (!node.regions.empty() || types.refusal(node) != nullptr) return;
  std::vector<const Type*> inputs;
  for (const Value input : node.inputs) inputs.push_back(&types[input]);
  const bool is_typed = node.primitive->apply != nullptr || std::ranges::all_of(inputs, &Type::is_tensor);
  if (!is_typed || std::ranges::none_of(inputs, [](const Type* type) { return type->value.has_value(); })) return;
  std::vector<Type> outputs(node.outputs.size(), Type::any());
  Inference inference(node.args(), inputs, outputs);
  node.primitive->infer(inference);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inference.read_value(i)) read.push_back(node.inputs[i]);
  }
}

// By value: whether it is known, and leads to one that a type rule reads.
std::vector<bool> find_needed(const Graph& graph, const Types& types) {
  std::vector<Value> pending;
  for_each_node(graph.top(), [&](const Node& node) { add_values_read(node, types, pending); });
  std::vector<bool> is_needed(graph.value_count());
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (is_needed[value->id] || !is_told(types[value])) continue;
    is_needed[value->id] = true;
    const Node* node = value->node;
    if (crosses_regions(value)) for_each_source(value, [&](Value source) { pending.push_back(source); });
    if (node == nullptr || node->is(kLoop) || node->primitive->has(kMeasures)) continue;
    pending.insert(pending.end(), node->inputs.begin(), node->inputs.end());
  }
  return is_needed;
}

}  // namespace

Types infer_with_needed_values(const Graph& graph, std::vector<Type>& arguments) {
  const std::vector<Type> offered = arguments;
  for (Type& type : arguments) {
    if (!is_coefficient(type)) type.value.reset();
  }
  Types types(graph, arguments);
  const auto has_value = [](const Type& type) { return type.value.has_value() && !is_coefficient(type); };
  if (std::ranges::none_of(offered, has_value) || !has_dynamic_node(graph, types)) return types;

  // One unknown shape hides what the rules after it would read, so they are asked with all that is offered.
  const std::vector<bool> is_needed = find_needed(graph, Types(graph, offered));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_needed[graph.top().arguments[i]->id]) arguments[i] = offered[i];
  }
  if (std::ranges::none_of(arguments, has_value)) return types;
  return {graph, arguments};
}

}  // namespace backflow
