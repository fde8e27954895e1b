#include <backflow/onnx.h>
#include <backflow/program.h>

#include <algorithm>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/faults.h"
#include "controlflow/inline_do.h"
#include "controlflow/lift.h"
#include "gradient/expand_recurrent.h"
#include "onnx/export/emitter.h"
#include "onnx/export/prepare.h"
#include "onnx/export/rules.h"
#include "onnx/export/writer.h"
#include "ops/registry.h"
#include "ops/type_rules.h"
#include "runtime/file.h"

namespace backflow {
namespace onnx_export {
namespace {

template <class Map>
const typename Map::mapped_type* find(const Map& map, std::string_view name) {
  const auto found = map.find(name);
  return found == map.end() ? nullptr : &found->second;
}

// A blob that the net takes from outside.
struct Input {
  Type type = Type::missing();
  const Tensor* initializer = nullptr;
  std::vector<std::string> dim_names;
  bool is_declared = false;
};

Input describe_input(std::string_view name, const Net& net, const ExportOptions& options) {
  const Tensor* example = find(options.examples, name);
  const Tensor* parameter = find(options.parameters, name);
  if (parameter == nullptr) parameter = find(net.initializers, name);
  if (parameter != nullptr &&
      (example == nullptr || (example->dtype() == parameter->dtype() && example->rank() == parameter->rank()))) {
    Type type = Type::of(*parameter);
    if (example != nullptr) widen(type, Type::of(*example));
    return {type, parameter};
  }
  if (const TensorType* declared = find(net.types, name);
      declared != nullptr && std::ranges::count(net.inputs, name) > 0) {
    if (declared->shape) return {Type::tensor(declared->dtype, *declared->shape), nullptr, declared->dim_names, true};
    if (example != nullptr) return {Type::tensor(declared->dtype, unknown_shape(example->rank())), nullptr, {}, true};
  }
  if (name == kRandomState) return {Type::tensor(DType::kInt64, {2})};
  if (example == nullptr) return {};
  return {Type::tensor(example->dtype(), unknown_shape(example->rank()))};
}

bool may_hold_axes(const Tensor* parameter) {
  return parameter != nullptr && !is_float(parameter->dtype()) && parameter->size() <= 2 * Shape::kMaxRank;
}

// With `fixes_axes`, small integer parameters are constants.
std::string encode(const Net& net, const ExportOptions& options, const std::vector<std::string>& fetch,
                   bool fixes_axes) {
  Lifted lifted(net, net.inputs, fetch);
  Builder build;
  std::vector<Input> inputs;
  std::vector<Type> types;
  Wires arguments;
  for (const Value argument : lifted.graph.top().arguments) {
    Input& input = inputs.emplace_back(describe_input(argument->name, net, options));
    const bool has_example = options.examples.contains(argument->name);
    if (fixes_axes && may_hold_axes(input.initializer) && !has_example) {
      input.type.value = *input.initializer;
      arguments.push_back(build.constant(*input.initializer));
    } else if (argument->name == kRandomState && !has_example && input.initializer == nullptr) {
      arguments.push_back(fresh_random_key(build));
    } else {
      arguments.push_back(input.type.is_tensor() ? build.input(input.type.dtype) : Wire());
    }
    types.push_back(input.type);
  }

  const Types known = prepare(lifted.graph, types);
  build.top().results = emit_graph(build, lifted.graph, known, arguments);
  const std::vector<bool> is_read = prune(build);

  std::vector<Port> input_ports;
  for (const Value argument : lifted.graph.top().arguments) {
    const Input& input = inputs[argument->index];
    const Wire wire = arguments[argument->index];
    if (!wire || !wire->is_argument || !(is_read[wire->id] || input.is_declared)) continue;
    input_ports.push_back({std::string(argument->name), wire, input.type.shape, input.dim_names, input.initializer});
  }
  std::vector<Port> output_ports;
  output_ports.reserve(fetch.size());
  for (size_t i = 0; i < fetch.size(); ++i) {
    output_ports.push_back({fetch[i], build.top().results[i], known[lifted.graph.top().results[i]].shape});
  }
  return write_model(build, net.name, input_ports, output_ports);
}

std::string encode(Net& net, const ExportOptions& options) {
  check_nesting(net);
  inline_do(net);
  const std::vector<std::string> fetch = options.fetch.empty() ? final_outputs(net) : options.fetch;
  if (fetch.empty()) fail("the net has no outputs; name what to fetch");
  expand_recurrent_gradients(net);
  try {
    return encode(net, options, fetch, false);
  } catch (const Error&) {
    // Some exporters keep axes and shapes in initializers, and a rank may hang on their values.
    return encode(net, options, fetch, true);
  }
}

}  // namespace
}  // namespace onnx_export

void export_onnx(Net net, const std::string& path, const ExportOptions& options) {
  validate(net);
  const Net file{.source = std::exchange(net.source, {})};
  write_file(path, in_file(file, [&] { return onnx_export::encode(net, options); }));
}

}  // namespace backflow
