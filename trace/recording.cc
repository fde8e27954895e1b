#include "trace/recording.h"

#include "ops/registry.h"
#include "runtime/access.h"
#include "runtime/fail.h"

namespace backflow::detail {
namespace {

std::vector<std::string> output_names(const Flat& result) {
  std::vector<std::string> names;
  const std::vector<Flat> items = items_of(result, &names);
  if (std::ranges::any_of(items, [](const Flat& item) { return item.descriptor.size() != 1; })) names.clear();
  for (size_t i = names.size(); i < result.leaves.size(); ++i) {
    names.push_back(result.leaves.size() == 1 ? "output" : fmt::format("output_{}", i));
  }
  return names;
}

void claim(std::set<std::string>& taken, const std::string& name, std::string_view role) {
  if (name.empty() || name.starts_with('%') || name == kRandomState) fail("{} cannot be called {}", role, quote(name));
  if (!taken.insert(name).second) {
    fail("{} is called {}, as is another input, output or parameter. Layers get names of their own from add().", role,
         quote(name));
  }
}

}  // namespace

Recording::Recording(const FlatFunction& f, const Flat& arguments) {
  for (const Array& x : arguments.leaves) {
    if (x.is_traced()) fail_escaped();
  }
  Tracer tracer;
  Flat traced = marked(arguments);
  for (Array& x : traced.leaves) x = like(x, tracer.input(tracer.fresh(), without_value(type_of(x))));
  result = f(traced);
  std::vector<std::string> inputs = tracer.blobs_of(traced.leaves);
  std::vector<std::string> outputs(result.leaves.size());
  for (std::string& name : outputs) name = tracer.fresh();
  net = tracer.finish(result.leaves, outputs);
  net.inputs = std::move(inputs);
  dependencies = std::move(tracer.dependencies);
}

bool Recording::is_current() const {
  const auto is_alike = [](const Capture& capture) {
    const ParameterState& state = *Inside::state(capture.parameter);
    const std::lock_guard lock(state.mutex);
    return state.value.dtype() == capture.dtype && state.value.shape() == capture.shape &&
           state.is_trained == capture.is_trained;
  };
  return std::ranges::all_of(dependencies.parameters, is_alike) &&
         std::ranges::all_of(dependencies.modes,
                             [](const auto& mode) { return mode.first->is_training == mode.second; });
}

std::vector<std::string> Recording::fetches() const {
  std::vector<std::string> blobs = net.outputs;
  for (const Capture& capture : dependencies.parameters) {
    if (capture.is_written) blobs.push_back(capture.blob);
  }
  if (dependencies.is_random) blobs.emplace_back(kRandomState);
  return blobs;
}

void Recording::feed(const Flat& arguments, Workspace& workspace) const {
  for (size_t i = 0; i < net.inputs.size(); ++i) {
    if (arguments.leaves[i].is_traced()) fail_escaped();
    workspace.set(net.inputs[i], arguments.leaves[i].tensor());
  }
  for (const Capture& capture : dependencies.parameters) workspace.set(capture.blob, capture.parameter.tensor());
  if (dependencies.is_random) workspace.set(kRandomState, random_key());
}

Flat Recording::collect(const Workspace& workspace) const {
  Flat values = result;
  for (size_t i = 0; i < values.leaves.size(); ++i)
    values.leaves[i] = like(result.leaves[i], workspace.tensor(net.outputs[i]));
  for (const Capture& capture : dependencies.parameters) {
    if (capture.is_written) Inside::state(capture.parameter)->store(workspace.tensor(capture.blob));
  }
  if (dependencies.is_random) random_key() = workspace.tensor(kRandomState);
  return values;
}

Net trace(const FlatFunction& f, const std::vector<Input>& inputs) {
  Tracer tracer;
  std::set<std::string> taken;
  Flat arguments{.descriptor = '(' + std::string(inputs.size(), 'r') + ')'};
  for (const auto& [name, dtype, shape] : inputs) {
    claim(taken, name, "an input");
    if (std::ranges::any_of(shape, [](int64_t dim) { return dim < kUnknownDim; })) {
      fail("the input {} cannot have the shape {}", quote(name), to_string(shape));
    }
    arguments.leaves.push_back(tracer.input(name, Type::tensor(dtype, shape)));
  }
  Flat result = f(arguments);
  for (Array& x : result.leaves) x = as_tensor(x);
  const std::vector<std::string> outputs = output_names(result);
  for (const std::string& name : outputs) claim(taken, name, "an output");

  Net net = tracer.finish(result.leaves, outputs);
  for (const Capture& capture : tracer.dependencies.parameters) {
    claim(taken, capture.parameter.name(), "a parameter");
    net.initializers[capture.blob] = Access::owned(Inside::state(capture.parameter)->load());
  }
  for (const Input& input : inputs) {
    net.inputs.push_back(input.name);
    net.types[input.name] = {input.dtype, input.shape};
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const Type type = type_of(result.leaves[i]); type.is_tensor()) net.types[outputs[i]] = {type.dtype, type.shape};
  }
  return net;
}

}  // namespace backflow::detail
