#include "passes/weights/fixed_values.h"

#include <algorithm>

namespace backflow {

FixedValues::FixedValues(const Graph& graph, const Types& types, const FixedInputs& inputs)
    : types_(types), kinds_(graph.value_count()) {
  for (size_t i = 0; i < inputs.holdings.size(); ++i) {
    if (inputs.holdings[i] != FixedInputs::Holding::kNone) kinds_[graph.top().arguments[i]->id] = Kind::kOfWeights;
  }
  for_each_node(graph.top(), [&](const Node& node) { add(node); });
}

FixedValues::Kind FixedValues::kind(Value value) const {
  if (types_.constant(value) != nullptr) return Kind::kConstant;
  return value->id < std::ssize(kinds_) ? kinds_[value->id] : Kind::kVarying;
}

void FixedValues::add(const Node& node) {
  Kind result = Kind::kConstant;
  for (const Value input : node.inputs) {
    if (!is_fixed(input)) return;
    result = std::max(result, kind(input));
  }
  if (!can_run_early(node)) return;
  kinds_.resize(node.output().graph().value_count());
  for (const Value output : node.outputs) kinds_[output->id] = result;
}

// Its results will be kept for good, so they must not be far larger than what they are made of.
bool FixedValues::can_run_early(const Node& node) const {
  constexpr int64_t kMostGrowth = 8, kAlwaysKept = 1 << 16;
  const Primitive& primitive = *node.primitive;
  if (!node.regions.empty() || primitive.reference == nullptr || primitive.has(kUpdate) || !types_.cannot_fail(node))
    return false;
  int64_t read = 0;
  for (const Value input : node.inputs) read += types_[input].shape.size();
  return std::ranges::all_of(node.outputs, [&](Value output) {
    return !types_[output].partial && types_[output].shape.size() <= std::max(kAlwaysKept, kMostGrowth * read);
  });
}

}  // namespace backflow
