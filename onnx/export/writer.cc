#include "onnx/export/writer.h"

#include <climits>

#include "controlflow/faults.h"
#include "onnx/export/opset.h"
#include "onnx/export/wires.h"
#include "proto/onnx_tensors.h"
#include "runtime/fail.h"
#include "runtime/name_table.h"
#include "runtime/reserved.h"

namespace backflow::onnx_export {
namespace {

namespace pb = onnx::pb;

// Protobuf's parsers stop at 100 nested messages, and a subgraph takes three.
constexpr int kDeepestBody = 31;

void write_type(Wire wire, const std::optional<Shape>& shape, const std::vector<std::string>& dim_names,
                pb::ValueInfoProto& info) {
  pb::TypeProto* type = info.mutable_type();
  if (wire->is_sequence) type = type->mutable_sequence_type()->mutable_elem_type();
  pb::TypeProto::Tensor& tensor = *type->mutable_tensor_type();
  tensor.set_elem_type(onnx::to_onnx_type(wire->dtype));
  if (!shape) return;
  pb::TensorShapeProto& dims = *tensor.mutable_shape();
  for (int axis = 0; axis < shape->rank(); ++axis) {
    pb::TensorShapeProto::Dimension& dim = *dims.add_dim();
    if ((*shape)[axis] != kUnknownDim) {
      dim.set_dim_value((*shape)[axis]);
    } else if (axis < std::ssize(dim_names) && !dim_names[axis].empty()) {
      dim.set_dim_param(dim_names[axis]);
    }
  }
}

void write_attribute(const Argument& argument, pb::AttributeProto& proto, onnx::TensorStore& store) {
  proto.set_name(argument.name);
  if (const auto* integer = std::get_if<int64_t>(&argument.value)) {
    proto.set_type(pb::AttributeProto::INT);
    proto.set_i(*integer);
  } else if (const auto* real = std::get_if<float>(&argument.value)) {
    proto.set_type(pb::AttributeProto::FLOAT);
    proto.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&argument.value)) {
    proto.set_type(pb::AttributeProto::STRING);
    proto.set_s(*text);
  } else if (const auto* tensor = std::get_if<Tensor>(&argument.value)) {
    proto.set_type(pb::AttributeProto::TENSOR);
    store.write(*tensor, *proto.mutable_t());
  } else if (const auto* reals = std::get_if<std::vector<float>>(&argument.value)) {
    proto.set_type(pb::AttributeProto::FLOATS);
    for (const float each : *reals) proto.add_floats(each);
  } else if (const auto* texts = std::get_if<std::vector<std::string>>(&argument.value)) {
    proto.set_type(pb::AttributeProto::STRINGS);
    for (const std::string& each : *texts) proto.add_strings(each);
  } else {
    proto.set_type(pb::AttributeProto::INTS);
    if (const auto* integers = std::get_if<List>(&argument.value)) {
      for (const int64_t each : *integers) proto.add_ints(each);
    }
  }
}

// Names are unique across all the graphs of the model.
class Writer {
 public:
  Writer(const Builder& build, onnx::TensorStore& store)
      : store_(store), names_(build.wire_count()), homes_(build.wire_count()) {}

  void write_top(const Body& top, const std::vector<Port>& inputs, const std::vector<Port>& outputs,
                 pb::GraphProto& graph) {
    for (const Port& input : inputs) {
      names_[input.wire->id] = values_.fresh(input.name);
      if (!input.is_frozen) write_port(input, names_[input.wire->id], *graph.add_input());
      if (input.initializer != nullptr) write_initializer(input, *graph.add_initializer());
    }
    for (const Port& output : outputs) {
      const std::string name(values_.fresh(output.name));
      write_port(output, name, *graph.add_output());
      if (names_[output.wire->id].empty() && !output.half) names_[output.wire->id] = name;
    }
    for (const Port& input : inputs) {
      if (input.half) widen_input(input, graph);
    }
    write_steps(top, graph, 0);
    for (int i = 0; i < graph.output_size(); ++i) {
      const std::string& name = graph.output(i).name();
      if (const std::optional<Half> half = outputs[i].half) {
        write_cast(outputs[i].wire, name, onnx::to_onnx_type(*half), graph);
      } else if (names_[outputs[i].wire->id] != name) {
        write_copy(outputs[i].wire, name, nullptr, graph);
      }
    }
  }

 private:
  static void write_port(const Port& port, const std::string& name, pb::ValueInfoProto& info) {
    info.set_name(name);
    write_type(port.wire, port.shape, port.dim_names, info);
    if (port.half) info.mutable_type()->mutable_tensor_type()->set_elem_type(onnx::to_onnx_type(*port.half));
  }

  void write_initializer(const Port& input, pb::TensorProto& proto) {
    proto.set_name(input.name);
    if (input.half) proto.set_data_type(onnx::to_onnx_type(*input.half));
    try {
      store_.write(*input.initializer, proto);
    } catch (const Error& error) {
      fail(error, "the model cannot hold {}: {}", quote(input.name), error.what());
    }
  }

  void widen_input(const Port& input, pb::GraphProto& graph) {
    std::string& name = names_[input.wire->id];
    // ONNX Runtime 1.26 crashes on a Cast of a float16 initializer that is an input too, even behind an Identity.
    if (input.half == Half::kFloat16 && input.initializer != nullptr && !input.is_frozen) {
      pb::NodeProto& shape = add_node("Shape", "Shape", nullptr, graph);
      shape.add_input(name);
      shape.add_output(std::string(values_.fresh(input.name + "/shape")));
      pb::NodeProto& same = add_node("Reshape", "Reshape", nullptr, graph);
      same.add_input(name);
      same.add_input(shape.output(0));
      name = values_.fresh(input.name + "/float16");
      same.add_output(name);
    }
    const std::string wide(values_.fresh(input.name + "/float32"));
    write_cast(input.wire, wide, onnx::to_onnx_type(DType::kFloat32), graph);
    name = wide;
  }

  void write_cast(Wire wire, const std::string& name, int32_t type, pb::GraphProto& graph) {
    pb::NodeProto& node = add_node("Cast", "Cast", nullptr, graph);
    node.add_input(names_[wire->id]);
    node.add_output(name);
    write_attribute({"to", type}, *node.add_attribute(), store_);
  }

  const std::string& define(Wire wire, const std::string& fallback) {
    std::string& name = names_[wire->id];
    if (name.empty()) name = values_.fresh(wire->name.empty() ? fallback : wire->name);
    return name;
  }

  pb::NodeProto& add_node(std::string_view type, std::string_view label, const Node* source, pb::GraphProto& graph) {
    pb::NodeProto& node = *graph.add_node();
    node.set_op_type(std::string(type));
    const std::string scope = source == nullptr ? "" : source->scope->path();
    node.set_name(std::string(nodes_.fresh((scope.empty() ? "" : scope + '/') + std::string(label))));
    if (!scope.empty()) {
      pb::StringStringEntryProto& entry = *node.add_metadata_props();
      entry.set_key("backflow.scope");
      entry.set_value(scope);
    }
    return node;
  }

  void write_copy(Wire wire, const std::string& name, const Node* source, pb::GraphProto& graph) {
    pb::NodeProto& node = add_node("Identity", "Identity", source, graph);
    node.add_input(names_[wire->id]);
    node.add_output(name);
  }

  void write_steps(const Body& body, pb::GraphProto& graph, int depth) {
    for (const Step* step : body.steps) {
      pb::NodeProto& node = add_node(step->type, step->label.empty() ? step->type : step->label, step->source, graph);
      for (const Wire input : step->inputs) node.add_input(input ? names_[input->id] : "");
      for (const Argument& attribute : step->attributes) write_attribute(attribute, *node.add_attribute(), store_);
      for (const Body* inner : step->bodies) {
        pb::AttributeProto& attribute = *node.add_attribute();
        attribute.set_name(step->type == "Loop" ? "body" : inner == step->bodies[0] ? "then_branch" : "else_branch");
        attribute.set_type(pb::AttributeProto::GRAPH);
        attribute.mutable_g()->set_name(node.name() + '/' + attribute.name());
        write_body(*step, *inner, *attribute.mutable_g(), depth + 1);
      }
      for (const Wire output : step->outputs) {
        node.add_output(define(output, node.name()));
        if (step->type != "Constant") homes_[output->id] = &body;
      }
    }
  }

  // Each result must be made by a node of the body, and by one for each time that it is listed.
  void write_body(const Step& owner, const Body& body, pb::GraphProto& graph, int depth) {
    if (depth > kDeepestBody) {
      const Operator* origin = owner.source == nullptr ? nullptr : owner.source->origin;
      fail(
          "the net cannot be exported to ONNX:\n  {}: it would lie in more than the {} nested graphs that a file can "
          "hold",
          origin == nullptr ? "an operator" : label(*origin), kDeepestBody);
    }
    for (const Wire argument : body.arguments) {
      pb::ValueInfoProto& info = *graph.add_input();
      info.set_name(define(argument, "carry"));
      write_type(argument, argument->shape, {}, info);
    }
    write_steps(body, graph, depth);
    for (const Wire result : body.results) {
      pb::ValueInfoProto& info = *graph.add_output();
      const bool is_own = homes_[result->id] == &body;
      info.set_name(is_own ? names_[result->id] : std::string(values_.fresh(names_[result->id])));
      write_type(result, result->shape, {}, info);
      if (is_own) {
        homes_[result->id] = nullptr;
      } else {
        write_copy(result, info.name(), owner.source, graph);
      }
    }
  }

  onnx::TensorStore& store_;
  NameTable values_;
  NameTable nodes_;
  std::vector<std::string> names_;  // by wire
  std::vector<const Body*> homes_;  // by wire: the body of which it can still be a result
};

}  // namespace

int64_t type_code(DType dtype) { return onnx::to_onnx_type(dtype); }
int64_t type_code(Half format) { return onnx::to_onnx_type(format); }

ByteSource write_model(Builder& build, const std::string& name, int64_t opset, const std::vector<Port>& inputs,
                       const std::vector<Port>& outputs, const Tensor* encodings) {
  for (const auto* ports : {&inputs, &outputs}) {
    for (const Port& port : *ports) {
      if (port.name.empty()) fail("ONNX has no input or output with an empty name");
    }
  }
  pb::ModelProto model;
  if (encodings != nullptr) {
    pb::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(std::string(kEncodingsBlob));
    entry.set_value(encodings->bytes(), encodings->byte_size());
  }
  model.set_ir_version(ir_version_of(opset));
  model.set_producer_name("backflow");
  model.add_opset_import()->set_version(opset);
  model.mutable_graph()->set_name(name.empty() ? "net" : name);
  onnx::TensorStore store;
  Writer(build, store).write_top(build.top(), inputs, outputs, *model.mutable_graph());
  ByteSource bytes = store.print(model);
  if (bytes.size() > INT_MAX) fail("the model is larger than the 2 GiB that one ONNX file can hold");
  return bytes;
}

}  // namespace backflow::onnx_export
