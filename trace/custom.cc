// A user's operator is a lowering onto one primitive, Custom, whose argument says which operator it is.
#include <backflow/custom.h>
#include <backflow/limits.h>

#include <shared_mutex>

#include "controlflow/lift.h"
#include "ops/custom.h"
#include "ops/registry.h"
#include "ops/reverse/pull_back.h"
#include "runtime/fail.h"
#include "trace/tracer.h"

namespace backflow {
namespace {

using detail::Tracer;

struct Definitions {
  std::shared_mutex mutex;
  std::map<std::string, CustomOperator, std::less<>> by_type;
};

Definitions& definitions() {
  static Definitions all;
  return all;
}

const CustomOperator& definition_for(Args args, size_t input_count, size_t output_count) {
  const std::shared_lock lock(definitions().mutex);
  const auto found = definitions().by_type.find(args.text("type"));
  if (found == definitions().by_type.end()) fail("the operator {} has not been defined", quote(args.text("type")));
  const CustomOperator& definition = found->second;
  if (input_count != definition.inputs || output_count != definition.outputs) {
    fail("{} has {} inputs and {} outputs", quote(definition.type), definition.inputs, definition.outputs);
  }
  return definition;
}

// The rest of the library expects no other exception than Error.
template <class Function, class... Inputs>
auto ask_user(const Function& function, std::string_view name, size_t count, const Inputs&... inputs) {
  try {
    auto answers = function(inputs...);
    if (answers.size() != count) fail("`{}` must give {} results, not {}", name, count, answers.size());
    return answers;
  } catch (const Cancelled&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(error.what());
  }
}

void infer_custom(Inference& node) {
  const CustomOperator& definition = definition_for(node.args, node.input_count(), node.output_count());
  std::vector<TensorType> inputs(node.input_count());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = {node.dtype(i), node.shape(i)};
  const std::vector<TensorType> outputs = definition.types
                                              ? ask_user(definition.types, "types", node.output_count(), inputs)
                                              : std::vector(node.output_count(), inputs[0]);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].shape) node.set(outputs[i].dtype, *outputs[i].shape, i);
  }
}

void evaluate_custom(Evaluation& node) {
  const CustomOperator& definition = definition_for(node.args, node.input_count(), node.output_count());
  std::vector<Tensor> inputs(node.input_count());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = node.input(i);
  const Tracer::Turn eagerly(nullptr);  // A trace calls this too, to fold constants.
  const std::vector<Tensor> outputs = ask_user(definition.forward, "forward", node.output_count(), inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool is_rounded = outputs[i].dtype() == DType::kFloat64 && node.dtype(i) == DType::kFloat32;
    if ((outputs[i].dtype() != node.dtype(i) && !is_rounded) || outputs[i].shape() != node.shape(i)) {
      fail("`forward` gave {} for output {}, which should be {}", describe(outputs[i]), i,
           describe(node.dtype(i), node.shape(i)));
    }
    node.set(outputs[i], i);
  }
}

// Traces the user's rule, and copies that trace into the current block.
std::vector<Value> traced_rule(const CustomOperator& definition, ValueList arguments) {
  Tracer tracer;
  std::vector<std::string> blobs;
  const auto stand_ins = [&](size_t count) {
    Arrays arrays(count);
    for (Array& x : arrays) x = tracer.array(blobs.emplace_back(tracer.fresh()), Type::any());
    return arrays;
  };
  const Arrays inputs = stand_ins(definition.inputs);
  const Arrays outputs = stand_ins(definition.outputs);
  const Arrays gradients =
      ask_user(definition.gradient, "gradient", inputs.size(), inputs, outputs, stand_ins(definition.outputs));
  const std::vector<std::string> results = tracer.blobs_of(gradients);
  if (tracer.dependencies.is_random || !tracer.dependencies.parameters.empty()) {
    fail("a gradient rule cannot use parameters or randomness");
  }

  std::vector<Value> values = Lifted(tracer.net(), blobs, results).call(arguments, Cloner::Serving::kCurrent);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!gradients[i].is_traced() && gradients[i].tensor() == Tensor()) values[i] = {};
  }
  return values;
}

void custom_gradient(Backward& back) {
  const CustomOperator& definition = definition_for(back.args, back.input_count(), back.node.outputs.size());
  if (!definition.gradient) fail("it has no gradient rule; give it one, or pass its inputs through stop_gradient()");
  apply_opaque_rule(back, [&](ValueList arguments) { return traced_rule(definition, arguments); });
}

constinit const Primitive kCustom{
    .name = "Custom",
    .doc = "The operator `type`, which the program has defined.",
    .inputs = {1, kMany},
    .outputs = {1, kMany},
    .arguments = "type",
    .traits = kFallible,
    .infer = infer_custom,
    .reference = evaluate_custom,
    .gradient = custom_gradient,
};

void lower_custom(Lowering& op) {
  const Node& node = op.graph.add(kCustom, op.inputs(), {{"type", op.op.type}}, op.output_count());
  for (size_t i = 0; i < op.output_count(); ++i) op.set(node.outputs[i], i);
}

}  // namespace

Operator define_operator(CustomOperator definition) {
  const std::string type = definition.type;
  if (type.empty() || !definition.forward) fail("an operator needs a type and a forward function");
  if (definition.inputs == 0 || definition.outputs == 0 ||
      std::max(definition.inputs, definition.outputs) > size_t{kMany}) {
    fail("the operator {} needs at least one input and one output", quote(type));
  }
  add_custom_primitive(kCustom);
  const std::lock_guard lock(definitions().mutex);
  const auto [entry, is_new] = definitions().by_type.emplace(type, std::move(definition));
  const CustomOperator& kept = entry->second;
  if (!is_new || !add_custom_type({.name = kept.type,
                                   .doc = "Defined by the program.",
                                   .inputs = static_cast<int>(kept.inputs),
                                   .outputs = static_cast<int>(kept.outputs),
                                   .lower = lower_custom})) {
    if (is_new) definitions().by_type.erase(entry);
    fail("there already is an operator of the type {}", quote(type));
  }
  return {.type = type, .domain = std::string(kCustomDomain)};
}

}  // namespace backflow
