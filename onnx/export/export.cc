#include <backflow/onnx.h>
#include <backflow/program.h>

#include <algorithm>
#include <unordered_set>

#include "controlflow/dataflow.h"
#include "controlflow/faults.h"
#include "controlflow/inline_do.h"
#include "controlflow/lift.h"
#include "graph/clone.h"
#include "onnx/export/emitter.h"
#include "onnx/export/opset.h"
#include "onnx/export/prepare.h"
#include "onnx/export/ranks.h"
#include "onnx/export/rules.h"
#include "onnx/export/writer.h"
#include "ops/primitives.h"
#include "ops/recurrent_loop.h"
#include "ops/regions.h"
#include "ops/registry.h"
#include "ops/type_rules.h"
#include "runtime/file.h"
#include "runtime/provenance.h"
#include "runtime/reserved.h"

namespace backflow {
namespace onnx_export {
namespace {

// How often the rest of a net may be written again, for another rank.
constexpr int kMostCopies = 3;

template <class Map>
const typename Map::mapped_type* find(const Map& map, std::string_view name) {
  const auto found = map.find(name);
  return found == map.end() ? nullptr : &found->second;
}

// A blob that the net takes from outside.
struct Input {
  Input(std::string_view name, const Net& net, const ExportOptions& options)
      : example(find(options.examples, name)), initializer(find(options.parameters, name)) {
    if (initializer == nullptr) initializer = find(net.initializers, name);
    if (initializer != nullptr) {
      type = Type::of(*initializer);
      if (example != nullptr) widen(type, Type::of(*example));
      is_frozen = options.frozen && example == nullptr;
      if (is_frozen && !is_float(type.dtype) && may_hold_shape()) type.value = *initializer;
      if (type.is_tensor()) return;
      initializer = nullptr;  // What is fed is of another kind.
      type = Type::missing();
    }
    if (std::ranges::find(net.inputs, name) != net.inputs.end()) declared = find(net.types, name);
    if (declared != nullptr && declared->shape) {
      type = Type::tensor(declared->dtype, *declared->shape);
    } else if (name == kRandomState) {
      type = Type::tensor(DType::kInt64, {2});
    } else if (example != nullptr) {
      type = Type::tensor(declared != nullptr ? declared->dtype : example->dtype(), unknown_shape(example->rank()));
    }
  }

  // Some exporters keep axes, shapes and scales in initializers.
  bool may_hold_shape() const {
    return initializer != nullptr && example == nullptr && (is_frozen || !is_float(initializer->dtype())) &&
           initializer->size() <= int64_t{2} * Shape::kMaxRank;
  }

  Type with_sizes_of_example() const {
    if (example == nullptr || !type.is_tensor() || !shapes_agree(type.shape, example->shape())) return type;
    return is_float(type.dtype) ? Type::tensor(type.dtype, example->shape())
                                : Type::constant(example->cast(type.dtype));
  }

  const Tensor* example;
  const Tensor* initializer;
  const TensorType* declared = nullptr;
  Type type = Type::missing();
  bool is_frozen = false;
};

// Each of the next three settles something about the inputs that was left open, and returns whether it did.

bool type_seeds_like_losses(const Graph& graph, const Types& types, std::vector<Input>& inputs) {
  bool changed = false;
  for_each_node(graph.top(), [&](const Node& node) {
    const Node* check = node.is(kSeed) ? node.inputs[0].made_by(kRequireSet) : nullptr;
    if (check == nullptr || check->inputs[0]->node != nullptr || check->inputs[0]->block != &graph.top()) return;
    const Type& loss = types[node.inputs[1]];
    if (!loss.is_tensor()) return;
    inputs[check->inputs[0]->index].type = Type::tensor(loss.dtype, loss.shape);
    changed = true;
  });
  return changed;
}

// The integer vectors that nodes of unknown rank read, and those that they are computed from.
std::vector<Value> lists_behind_unknown_ranks(const Graph& graph, const Types& types) {
  std::vector<Value> lists;
  std::unordered_set<int> seen;
  const auto note = [&](Value value) {
    const Type& type = types[value];
    if (type.is_tensor() && !is_float(type.dtype) && !type.is_static() && seen.insert(value->id).second) {
      lists.push_back(value);
    }
  };
  const auto is_unknown = [&](Value value) { return types[value].kind == Type::Kind::kAny; };
  for_each_node(graph.top(), [&](const Node& node) {
    if (!node.regions.empty() || std::ranges::any_of(node.inputs, is_unknown)) return;
    if (std::ranges::any_of(node.outputs, is_unknown)) std::ranges::for_each(node.inputs, note);
  });
  for (size_t next = 0; next < lists.size();) {
    const Value list = lists[next++];
    if (list->node != nullptr && list->node->regions.empty()) {
      std::ranges::for_each(list->node->inputs, note);
    } else {
      for_each_source(list, note);
    }
  }
  return lists;
}

// The length of a fed shape is the rank of a result.
bool fix_lengths_of_shapes(const Graph& graph, const Types& types, std::vector<Input>& inputs) {
  bool changed = false;
  for (const Value list : lists_behind_unknown_ranks(graph, types)) {
    if (list->node != nullptr || list->block != &graph.top()) continue;
    Input& input = inputs[list->index];
    if (input.example == nullptr || input.example->rank() != 1 || input.initializer != nullptr) continue;
    input.type.shape = input.example->shape();
    changed = true;
  }
  return changed;
}

// A rank may hang on the values of these.
bool fix_short_parameters(const Graph& graph, const Types& types, std::vector<Input>& inputs) {
  bool is_needed = false;
  for_each_node(graph.top(), [&](const Node& node) {
    for (const Value output : node.outputs) is_needed |= types[output].kind == Type::Kind::kAny;
  });
  bool changed = false;
  for (Input& input : inputs) {
    if (!is_needed || !input.may_hold_shape() || input.type.value) continue;
    input.type.value = *input.initializer;
    changed = true;
  }
  return changed;
}

RankSettler rank_settler(const Net& net, const std::vector<Type>& given, const std::vector<Input>& inputs,
                         const std::vector<std::string>& fetch, int most_copies) {
  std::vector<Type> examples;
  examples.reserve(inputs.size());
  for (const Input& input : inputs) examples.push_back(input.with_sizes_of_example());
  std::vector<std::optional<int>> ranks;
  ranks.reserve(fetch.size());
  for (const std::string& name : fetch) {
    const TensorType* declared = find(net.types, name);
    ranks.push_back(declared != nullptr && declared->shape ? std::optional(declared->shape->rank()) : std::nullopt);
  }
  return {given, std::move(examples), std::move(ranks), most_copies};
}

Wire wire_for(Builder& build, std::string_view name, const Input& input) {
  if (input.type.value) return build.constant(*input.type.value);
  if (name == kRandomState && input.example == nullptr && input.initializer == nullptr) return fresh_random_key(build);
  return input.type.is_tensor() ? build.input(input.type.dtype) : Wire();
}

ByteSource encode(const Graph& graph, const Types& types, const std::vector<Input>& inputs,
                  const std::vector<std::string>& fetch, const Net& net, const ExportOptions& options) {
  const Block& top = graph.top();
  Builder build;
  Wires arguments;
  arguments.reserve(inputs.size());
  for (const Value argument : top.arguments)
    arguments.push_back(wire_for(build, argument->name, inputs[argument->index]));
  build.top().results = emit_graph(build, graph, types, arguments);
  prune(build);
  const int64_t opset = settle_opset(build, options.opset);
  const std::vector<bool> is_read = prune(build);

  std::vector<Port> input_ports;
  for (const Value argument : top.arguments) {
    const Input& input = inputs[argument->index];
    const Wire wire = arguments[argument->index];
    if (!wire || !wire->is_argument || (!is_read[wire->id] && input.declared == nullptr)) continue;
    input_ports.push_back(
        {std::string(argument->name), wire, input.type.shape, {}, input.initializer, input.is_frozen});
    if (input.declared != nullptr) input_ports.back().dim_names = input.declared->dim_names;
  }
  std::vector<Port> output_ports;
  output_ports.reserve(fetch.size());
  for (size_t i = 0; i < fetch.size(); ++i) {
    output_ports.push_back({fetch[i], build.top().results[i], types[top.results[i]].shape});
  }
  for (auto* ports : {&input_ports, &output_ports}) {
    for (Port& port : *ports) {
      if (!port.wire->is_sequence) port.half = half_of(provenance_of(net).halves, port.name, port.wire->dtype);
    }
  }
  return write_model(build, net.name, opset, input_ports, output_ports,
                     Input(kEncodingsBlob, net, options).initializer);
}

// ONNX has no gradients of its recurrent layers.
std::vector<Value> expand_recurrent_gradient(const Node& node, ValueList inputs) {
  if (!node.is(kRecurrentGradient)) return {};
  return at_operator(*node.origin, [&] { return recurrent::write_gradient_as_loops(node, inputs); });
}

ByteSource encode(Net& net, const ExportOptions& options) {
  inline_do(net);
  const std::vector<std::string> fetch = options.fetch.empty() ? final_outputs(net) : options.fetch;
  if (fetch.empty()) fail("the net has no outputs; name what to fetch");
  const Lifted lifted(net, net.inputs, fetch);
  std::vector<Input> inputs;
  for (const Value argument : lifted.graph.top().arguments) inputs.emplace_back(argument->name, net, options);
  for (int most_copies = kMostCopies;;) {
    Graph graph;
    Cloner(graph, Cloner::Serving::kOriginal, expand_recurrent_gradient).fill(graph.top(), lifted.graph.top());
    std::vector<Type> given;
    given.reserve(inputs.size());
    for (const Input& input : inputs) given.push_back(input.type);
    Types types = prepare(graph, given);
    RankSettler ranks = rank_settler(net, given, inputs, fetch, most_copies);
    while (!type_seeds_like_losses(graph, types, inputs) && !fix_lengths_of_shapes(graph, types, inputs) &&
           !fix_short_parameters(graph, types, inputs)) {
      if (ranks.settle_next(graph, types)) continue;
      if (!ranks.regrets_copies(graph, types)) return encode(graph, types, inputs, fetch, net, options);
      most_copies = 0;
      break;
    }
  }
}

}  // namespace
}  // namespace onnx_export

void export_onnx(Net net, const std::string& path, const ExportOptions& options) {
  if (options.opset != 0 &&
      (options.opset < ExportOptions::kLowestOpset || options.opset > ExportOptions::kHighestOpset)) {
    fail("the opset must be from {} to {}, not {}", ExportOptions::kLowestOpset, ExportOptions::kHighestOpset,
         options.opset);
  }
  validate(net);
  const std::string source = std::exchange(net.source, {});  // Lifting would name it a second time.
  write_file(path, in_file(source, [&] { return onnx_export::encode(net, options); }));
}

}  // namespace backflow
