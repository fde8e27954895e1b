#include "ops/reverse/pull_back.h"

#include "graph/clone.h"
#include "ops/fitting.h"
#include "ops/reverse/sweep.h"

namespace backflow {
namespace {

// A bool scalar: whether the gradient is there.
Value is_present(Value gradient) {
  Graph& graph = gradient.graph();
  const Value token = cast(scalar_like(gradient, 0), DType::kFloat32);
  return graph.add(kGradientOf, {token, constant(graph, Tensor::scalar(0.0F))}, {}, 2).outputs[1];
}

}  // namespace

std::vector<Value> pull_back(ValueList inputs, std::span<const int64_t> wanted,
                             const std::function<SeededOutputs(ValueList)>& function) {
  Graph scratch;
  Block& top = scratch.top();
  for (size_t i = 0; i < inputs.size(); ++i) scratch.add_argument(top);
  const auto [outputs, seeds] = function(ValueList(top.arguments));
  std::vector<Value> gradients;
  for (const int64_t place : wanted) gradients.push_back(top.arguments[place]);
  Roles unused;
  gradients = sweep_backward(scratch, outputs, seeds, gradients, unused);

  Cloner cloner(inputs[0].graph(), Cloner::Serving::kCurrent);
  cloner.call(top, inputs);
  for (Value& gradient : gradients) gradient = cloner[gradient];
  return gradients;
}

void differentiate_as(Backward& back, const RegionBuilder& function) {
  std::vector<int64_t> wanted;
  for (size_t i = 0; i < back.input_count(); ++i) {
    if (back.wants(i)) wanted.push_back(static_cast<int64_t>(i));
  }
  std::vector<Value> inputs(back.node.inputs.begin(), back.node.inputs.end());
  for (size_t i = 0; i < back.node.outputs.size(); ++i) {
    if (back.grad(i)) inputs.push_back(back.grad(i));
  }
  const std::vector<Value> gradients = pull_back(inputs, wanted, [&](ValueList stand_ins) {
    SeededOutputs seeded{function(stand_ins.first(back.input_count()))};
    auto seed = stand_ins.begin() + std::ssize(back.node.inputs);
    for (size_t i = 0; i < seeded.outputs.size(); ++i) seeded.seeds.push_back(back.grad(i) ? *seed++ : Value());
    return seeded;
  });
  for (size_t i = 0; i < wanted.size(); ++i) back.give(wanted[i], gradients[i]);
}

void apply_opaque_rule(Backward& back, const RegionBuilder& rule) {
  const Node& node = back.node;
  const std::vector<Value> seeds =
      node.outputs.size() == 1 ? std::vector{back.grad()} : dense_gradients(back, node.outputs.size());
  std::vector<Value> arguments(node.inputs.begin(), node.inputs.end());
  arguments.insert(arguments.end(), node.outputs.begin(), node.outputs.end());
  arguments.insert(arguments.end(), seeds.begin(), seeds.end());

  std::vector<size_t> given;
  const ValueList gradients = add_if(is_present(seeds[0]), [&](bool is_there) {
    if (!is_there) return std::vector(given.size(), seeds[0].graph().add(kAbsent, {}).output());
    std::vector<Value> fitted;
    const std::vector<Value> found = rule(arguments);
    for (size_t i = 0; i < found.size(); ++i) {
      if (!back.wants(i) || !found[i]) continue;
      given.push_back(i);
      fitted.push_back(expect_shape(found[i], shape_of(back.input(i)), "what the gradient rule gives"));
    }
    return fitted;
  });
  for (size_t k = 0; k < given.size(); ++k) back.give(given[k], gradients[k]);
}

}  // namespace backflow
