#include "onnx/import/reader.h"

#include <algorithm>
#include <set>

#include "onnx/import/classical.h"
#include "onnx/import/control.h"
#include "onnx/import/linear_attention.h"
#include "onnx/import/scopes.h"
#include "onnx/import/sigmoids.h"
#include "ops/onnx/tables.h"
#include "ops/registry.h"
#include "proto/onnx_tensors.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"
#include "runtime/text.h"

namespace backflow::onnx {
namespace {

using Opsets = google::protobuf::RepeatedPtrField<pb::OperatorSetIdProto>;

bool is_standard(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

// ONNX Runtime writes one of its own operators into the standard domain.
bool is_microsofts(const pb::NodeProto& node) {
  return node.domain() == kMicrosoftDomain ||
         (is_standard(node.domain()) && node.op_type() == "SimplifiedLayerNormalization");
}

// Puts the place of a fault before its message.
template <class Action>
void at(std::string_view kind, std::string_view name, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    fail(error, "{} {}: {}", visible(kind), quote(name), error.what());
  }
}

// Of several, the highest counts.
int64_t standard_opset(const Opsets& opsets, int64_t fallback) {
  std::optional<int64_t> highest;
  for (const pb::OperatorSetIdProto& opset : opsets) {
    if (is_standard(opset.domain())) highest = std::max(highest.value_or(INT64_MIN), opset.version());
  }
  if (highest && (*highest < 1 || *highest > kNewestOpset)) {
    fail("opset {} is not supported: the newest that Backflow knows is {}", *highest, kNewestOpset);
  }
  return highest.value_or(fallback);
}

// The element type of a tensor that the node holds, as Constant and ConstantOfShape do.
std::optional<int64_t> stored_type(const Call& call) {
  for (const auto& [name, attribute] : call.attributes) {
    if (name == "value")
      return attribute.proto->has_t() ? std::optional(attribute.proto->t().data_type()) : std::nullopt;
    if (name == "sparse_value") return attribute.proto->sparse_tensor().values().data_type();
    if (name == "value_string" || name == "value_strings") return pb::TensorProto::STRING;
  }
  return {};
}

void drop_trailing_gaps(Names& names) {
  while (!names.empty() && names.back().empty()) names.pop_back();
}

const std::string& blob_of(const std::string& value, const Frame& frame) {
  if (const std::string* blob = frame.find(value)) return *blob;
  fail("the value {} is not defined: it is no input or initializer, and no node makes it", quote(value));
}

// A node counts once more for each kilobyte that a copy of it takes. Tensors are shared, and subgraphs count
// themselves.
int64_t weight(const Call& call) {
  size_t bytes = call.scope.size() + call.node.name().size();
  for (const Names* names : {&call.inputs, &call.outputs}) {
    for (const std::string& name : *names) bytes += sizeof(std::string) + name.size();
  }
  for (const auto& [name, attribute] : call.attributes) {
    const pb::AttributeProto& proto = *attribute.proto;
    const bool is_copied = !proto.has_t() && !proto.has_sparse_tensor() && !proto.has_g();
    bytes += name.size() + (is_copied ? proto.SpaceUsedLong() : 0);
  }
  return static_cast<int64_t>(1 + bytes / 1024);
}

TensorType read_type(const pb::TypeProto::Tensor& proto) {
  TensorType type{.dtype = from_onnx_type(proto.elem_type())};
  if (!proto.has_shape()) return type;
  Shape shape;
  for (const auto& dim : proto.shape().dim()) {
    shape.push_back(dim.has_dim_value() ? std::max<int64_t>(dim.dim_value(), -1) : -1);
    type.dim_names.push_back(dim.dim_param());
  }
  if (std::ranges::all_of(type.dim_names, &std::string::empty)) type.dim_names.clear();
  type.shape = shape;
  return type;
}

// The standard divides by the output's length before it is rounded. PyTorch and ONNX Runtime round it first.
void align_corners_as_pytorch(Operator& resize) {
  for (Argument& argument : resize.arguments) {
    auto* text = std::get_if<std::string>(&argument.value);
    if (text != nullptr && *text == "align_corners") *text = "align_rounded_corners";
  }
}

}  // namespace

const std::string* Frame::find(std::string_view value) const {
  for (const Frame* frame = this; frame != nullptr; frame = frame->outer) {
    if (const auto found = frame->blobs.find(value); found != frame->blobs.end()) return &found->second;
  }
  return nullptr;
}

const pb::FunctionProto* Reader::function_of(const pb::NodeProto& node) const {
  const auto found = functions_.find({node.domain(), node.op_type(), node.overload()});
  return found == functions_.end() ? nullptr : found->second;
}

// Notes the names that the file uses, and refuses all unknown operators at once.
void Reader::survey() {
  for (const pb::FunctionProto& function : model_.functions()) {
    if (!functions_.insert({{function.domain(), function.name(), function.overload()}, &function}).second) {
      fail("the function {} is defined twice", quote(function.name()));
    }
  }
  std::unordered_set<std::string_view> known(kControlTypes.begin(), kControlTypes.end());
  for (const OperatorType* type : operator_types(kOnnxDomain)) known.insert(type->name);
  known.insert(kLinearAttention);
  std::unordered_set<std::string_view> classical;
  for (const OperatorType& type : classical_operators()) classical.insert(known.extract(type.name));
  std::unordered_set<std::string_view> microsofts;
  for (const OperatorType* type : operator_types(kMicrosoftDomain)) microsofts.insert(type->name);
  std::set<std::string> unknown;
  std::unordered_set<const pb::FunctionProto*> called;
  std::vector<std::tuple<const Nodes*, bool, int>> pending;
  const auto note_graph = [&](const pb::GraphProto& graph, bool in_function, int depth) {
    check_depth(depth, "subgraphs");
    pending.emplace_back(&graph.node(), in_function, depth);
    if (!in_function) graph_values_.merge(values_of(graph));
  };
  for (note_graph(model_.graph(), false, 0); !pending.empty();) {
    const auto [nodes, in_function, depth] = pending.back();
    pending.pop_back();
    for (const pb::NodeProto& node : *nodes) {
      for (const pb::AttributeProto& attribute : node.attribute()) {
        if (attribute.has_g()) note_graph(attribute.g(), in_function, depth + 1);
      }
      if (const pb::FunctionProto* function = function_of(node)) {
        if (called.insert(function).second) pending.emplace_back(&function->node(), true, 0);
      } else if (is_microsofts(node) && microsofts.contains(node.op_type())) {
        continue;
      } else if (!is_standard(node.domain())) {
        if (node.domain() == kClassicalDomain && classical.contains(node.op_type())) continue;
        unknown.insert(fmt::format("{} (domain {})", visible(node.op_type()), visible(node.domain())));
      } else if (!known.contains(node.op_type())) {
        unknown.insert(node.op_type().empty() ? "one without a type" : visible(node.op_type()));
      }
    }
  }
  std::string list;
  for (const std::string& type : unknown) list += (list.empty() ? "" : ", ") + type;
  if (unknown.size() == 1) fail("the model uses an operator that is not supported: {}", list);
  if (unknown.size() > 1) fail("the model uses {} operators that are not supported: {}", unknown.size(), list);
}

std::string Reader::fresh(std::string_view start) {
  std::string name(start);
  int& number = numbers_.try_emplace(name, 1).first->second;
  while (graph_values_.contains(name) || !taken_.insert(name).second) name = fmt::format("{}_{}", start, ++number);
  return name;
}

// The first value of a name keeps it. The main graph's come first, and those of functions last.
std::string Reader::claim(std::string_view value) {
  if (value.empty()) fail("a value has no name");
  const bool is_free = call_stack_.empty() && taken_.emplace(value).second;
  return is_free ? std::string(value) : fresh(value);
}

void Reader::add_initializer(const std::string& blob, Tensor value, const google::protobuf::Message& origin) {
  net_.initializers[blob] = std::move(value);
  origins_.by_blob[blob] = &origin;
}

Tensor Reader::read_weight(const pb::TensorProto& proto) {
  return weights_ == Weights::kLayouts && !proto.dims().empty() ? TensorStore::layout(proto) : store_.read(proto);
}

void Reader::read_initializers(const pb::GraphProto& graph, Frame& frame) {
  const auto read = [&](const pb::TensorProto& values, const auto& proto) {
    const std::string& name = values.name();
    at("initializer", name, [&] {
      const auto [entry, is_new] = frame.blobs.try_emplace(name);
      if (!is_new) fail("it is defined twice");
      entry->second = claim(name);
      foreign_.note(entry->second, values.data_type());
      if (is_readable(values.data_type())) add_initializer(entry->second, read_weight(proto), proto);
      ++origins_.uses[&proto];
    });
  };
  for (const pb::TensorProto& tensor : graph.initializer()) read(tensor, tensor);
  for (const pb::SparseTensorProto& tensor : graph.sparse_initializer()) read(tensor.values(), tensor);
}

void Reader::declare(const pb::ValueInfoProto& value) {
  const pb::TypeProto::Tensor& type = value.type().tensor_type();
  if (type.elem_type() == 0) return;
  net_.types.try_emplace(value.name(), read_type(type));
  foreign_.note(value.name(), type.elem_type());
}

void Reader::read_inputs(Frame& frame) {
  const auto stored = frame.blobs;
  for (const pb::ValueInfoProto& input : model_.graph().input()) {
    at("input", input.name(), [&] {
      const int32_t type = input.type().tensor_type().elem_type();
      const bool is_stored = stored.contains(input.name());
      if (!is_stored || (is_readable(type) && (!half_of(type) || foreign_.half(input.name())))) declare(input);
      if (is_stored) return;
      const auto [entry, is_new] = frame.blobs.emplace(input.name(), claim(input.name()));
      if (!is_new) fail("it is defined twice");
      net_.inputs.push_back(input.name());
      if (!input.type().has_optional_type()) return;
      entry->second = fresh(input.name() + "/optional");
      const int32_t held = input.type().optional_type().elem_type().tensor_type().elem_type();
      if (half_of(held)) foreign_.note(entry->second, held);
      net_.add("AbsentIfUnset", {input.name()}, {entry->second}).domain = kPrimitiveDomain;
    });
  }
}

Argument::Value Reader::value_of(const pb::AttributeProto& attribute, bool is_weight) {
  using Proto = pb::AttributeProto;
  const auto holds = [&](int type, bool is_set) { return attribute.type() == 0 ? is_set : attribute.type() == type; };
  const auto list = [](const auto& field) {
    return field.empty() ? Argument::Value() : Argument::Value(std::vector(field.begin(), field.end()));
  };
  if (holds(Proto::INT, attribute.has_i())) return attribute.i();
  if (holds(Proto::FLOAT, attribute.has_f())) return attribute.f();
  if (holds(Proto::STRING, attribute.has_s())) return attribute.s();
  if (holds(Proto::INTS, !attribute.ints().empty())) return list(attribute.ints());
  if (holds(Proto::FLOATS, !attribute.floats().empty())) return list(attribute.floats());
  if (holds(Proto::STRINGS, !attribute.strings().empty())) return list(attribute.strings());
  if (holds(Proto::TYPE_PROTO, attribute.has_tp())) return {};  // Types are found when the net runs.
  if (!attribute.has_t() && !attribute.has_sparse_tensor()) fail("it holds no number, text, list or tensor");
  if (!tensors_.contains(&attribute)) {
    tensors_[&attribute] = !attribute.has_t() ? store_.read(attribute.sparse_tensor())
                           : is_weight        ? read_weight(attribute.t())
                                              : store_.read(attribute.t());
  }
  return tensors_[&attribute];
}

Operator Reader::operator_of(const Call& call) {
  Operator op{.type = call.node.op_type(),
              .outputs = call.outputs,
              .name = call.node.name(),
              .scope = call.scope,
              .domain = std::string(is_microsofts(call.node) ? kMicrosoftDomain : kOnnxDomain),
              .version = is_microsofts(call.node) ? 1 : call.opset};
  for (const auto& entry : call.attributes) {
    at("attribute", entry.first, [&] {
      if (entry.first == kOmittedInputs) fail("there is no such attribute");
      op.arguments.emplace_back(std::string(entry.first), value_of(*entry.second.proto, op.type == "Constant"));
    });
    ++origins_.uses[entry.second.proto];
    if (op.type == "Constant" && !op.outputs.empty()) origins_.by_blob[op.outputs[0]] = entry.second.proto;
  }
  if (op.type == "Resize" && model_.producer_name() == "pytorch") align_corners_as_pytorch(op);
  std::vector<int64_t> omitted;
  for (int64_t i = 0; i < std::ssize(call.inputs); ++i) {
    call.inputs[i].empty() ? omitted.push_back(i) : op.inputs.push_back(call.inputs[i]);
  }
  if (!omitted.empty()) op.arguments.emplace_back(std::string(kOmittedInputs), std::move(omitted));
  for (std::string& output : op.outputs) {
    if (output.empty()) output = fresh("unused");
  }
  return op;
}

// No tensor shows that it stands for a 16-bit float, so CastLike must be told. A cast to a value's own type does
// nothing.
void Reader::settle_half_cast(Operator& op) const {
  const bool is_cast = op.inputs.size() == (op.type == "Cast" ? 1 : 2) && (op.type == "Cast" || op.type == "CastLike");
  const std::optional<Half> format = is_cast && op.outputs.size() == 1 ? foreign_.half(op.outputs[0]) : std::nullopt;
  if (!format) return;
  op.type = "Cast";
  op.inputs.resize(1);
  op.arguments = {
      {"to", foreign_.half(op.inputs[0]) == format ? to_onnx_type(DType::kFloat32) : to_onnx_type(*format)}};
}

void Reader::expand(const pb::FunctionProto& function, const Call& call, Net& net) {
  if (std::ranges::find(call_stack_, &function) != call_stack_.end()) fail("the function calls itself");
  if (std::ssize(call.inputs) > function.input_size() || std::ssize(call.outputs) > function.output_size()) {
    fail("it has {} inputs and {} outputs, but the function has {} and {}", call.inputs.size(), call.outputs.size(),
         function.input_size(), function.output_size());
  }
  Attributes passed = call.attributes;
  Frame frame{.opset = standard_opset(function.opset_import(), call.opset),
              .passed = &passed,
              .scope = call.scope + (call.scope.empty() ? "" : "/") + function.name()};
  for (const pb::AttributeProto& fallback : function.attribute_proto()) {
    passed.try_emplace(fallback.name(), Attribute{&fallback, &frame});
  }
  for (int i = 0; i < function.input_size(); ++i) {
    if (!frame.blobs.emplace(function.input(i), i < std::ssize(call.inputs) ? call.inputs[i] : "").second) {
      fail("the value {} is defined twice", quote(function.input(i)));
    }
  }
  call_stack_.push_back(&function);
  read_nodes(function.node(), frame, net);
  call_stack_.pop_back();
  for (int i = 0; i < std::ssize(call.outputs); ++i) {
    if (call.outputs[i].empty()) continue;
    const std::string& result = blob_of(function.output(i), frame);
    if (result.empty()) fail("its output {} is an input that was left out", i);
    foreign_.refuse(result);
    foreign_.note_like(call.outputs[i], result);
    net.operators.push_back({.type = "Identity",
                             .inputs = {result},
                             .outputs = {call.outputs[i]},
                             .name = call.node.name(),
                             .scope = call.scope,
                             .domain = std::string(kPrimitiveDomain)});
  }
}

// A function serves many modules, so what PyTorch notes in it is true of one call at most.
std::string Reader::scope_of(const pb::NodeProto& node, const Frame& frame) const {
  if (std::optional<std::string> scope = own_scope(node)) return std::move(*scope);
  const std::string scope = call_stack_.empty() ? torch_scope(node) : "";
  return scope.empty() ? frame.scope : scope;
}

void Reader::read_node(const pb::NodeProto& node, const Frame& frame, Net& net) {
  stop_if_cancelled();
  Call call{.node = node, .opset = frame.opset, .scope = scope_of(node, frame)};
  for (const std::string& value : node.input()) call.inputs.push_back(value.empty() ? value : blob_of(value, frame));
  for (const std::string& value : node.output()) call.outputs.push_back(value.empty() ? value : frame.blobs.at(value));
  drop_trailing_gaps(call.inputs);
  drop_trailing_gaps(call.outputs);
  for (const pb::AttributeProto& proto : node.attribute()) {
    if (proto.name().starts_with("__")) continue;  // A tool's own note.
    Attribute attribute{&proto, &frame};
    if (!proto.ref_attr_name().empty()) {
      if (frame.passed == nullptr) fail("the attribute {} refers to a call, outside any function", quote(proto.name()));
      const auto found = frame.passed->find(proto.ref_attr_name());
      if (found == frame.passed->end()) continue;
      attribute = found->second;
    }
    if (!call.attributes.emplace(proto.name(), attribute).second) {
      fail("the attribute {} is given twice", quote(proto.name()));
    }
  }
  if (!call_stack_.empty()) expansion_ += weight(call);
  if (expansion_ > limit(Limit::kFunctionNodes)) {
    fail_at_limit(Limit::kFunctionNodes, "the model's functions expand to too many nodes");
  }
  if (const pb::FunctionProto* function = function_of(node)) return expand(*function, call, net);
  for (const std::string& input : call.inputs) foreign_.refuse(input);
  if (const std::optional<int64_t> type = stored_type(call); type && !call.outputs.empty()) {
    foreign_.note(call.outputs[0], *type);
    if (!is_readable(*type)) return;
  }
  if (node.domain() == kClassicalDomain) return add_classical(*this, call, operator_of(call), net);
  if (is_microsofts(node)) {
    foreign_.follow(call);
    return net.operators.push_back(operator_of(call));
  }
  if (call.opset == 0) fail("the model imports no opset of the standard operators");
  if (std::ranges::find(kControlTypes, node.op_type()) != kControlTypes.end()) return read_control(*this, call, net);
  if (node.op_type() == kLinearAttention) return expand(built_in_.emplace_back(linear_attention(call)), call, net);
  foreign_.follow(call);
  net.operators.push_back(operator_of(call));
  settle_half_cast(net.operators.back());
}

void Reader::read_nodes(const Nodes& nodes, Frame& frame, Net& net) {
  check_depth(depth_++, "subgraphs and functions");
  const NodeOrders::Order& order = orders_.of(nodes);
  for (const std::string_view value : order.early) {
    if (frame.find(value) != nullptr) fail("the value {} is defined twice", quote(value));
  }
  for (const pb::NodeProto& node : nodes) {
    for (const std::string& value : node.output()) {
      if (!value.empty() && !frame.blobs.emplace(value, claim(value)).second) {
        fail("the value {} is defined twice", quote(value));
      }
    }
  }
  for (const pb::NodeProto* node : order.nodes) {
    const bool has_name = !node->name().empty() || node->output().empty();
    at(node->op_type(), has_name ? node->name() : node->output(0), [&] { read_node(*node, frame, net); });
  }
  --depth_;
}

Names Reader::read_subgraph(const Attribute& subgraph, const Names& inputs, const Call& call, Net& net) {
  const pb::GraphProto& graph = subgraph.proto->g();
  const Frame& outer = *subgraph.frame;
  Frame frame{.outer = &outer, .opset = outer.opset, .passed = outer.passed, .scope = call.scope};
  read_initializers(graph, frame);
  std::unordered_set<std::string_view> seen;
  for (int i = 0; i < graph.input_size(); ++i) {
    const std::string& value = graph.input(i).name();
    if (!seen.insert(value).second) fail("the value {} is defined twice", quote(value));
    if (i < std::ssize(inputs)) {
      frame.blobs[value] = inputs[i];
      if (const int32_t type = graph.input(i).type().tensor_type().elem_type(); half_of(type))
        foreign_.note(inputs[i], type);
    } else if (!frame.blobs.contains(value)) {
      fail("nothing is passed to the input {} of its subgraph", quote(value));
    }
  }
  read_nodes(graph.node(), frame, net);
  Names outputs;
  for (const pb::ValueInfoProto& output : graph.output()) {
    outputs.push_back(blob_of(output.name(), frame));
    if (outputs.back().empty()) fail("the output {} is an input that was left out", quote(output.name()));
    foreign_.refuse(outputs.back());
  }
  return outputs;
}

Net Reader::read() {
  if (!model_.has_graph()) fail("the model has no graph");
  const pb::GraphProto& graph = model_.graph();
  // Opsets came with version 3 of the format.
  Frame frame{.opset = standard_opset(model_.opset_import(), model_.ir_version() < 3 ? 1 : 0)};
  survey();
  // The seed of an output "y" is commonly fed as "dy", which a value hidden in a subgraph or function must not replace.
  const std::unordered_set<std::string_view> visible = values_of(graph);
  for (const pb::ValueInfoProto& output : graph.output()) {
    if (const std::string seed = "d" + output.name(); !visible.contains(seed)) taken_.insert(seed);
  }
  net_.name = graph.name();
  net_.source = store_.model_path();
  read_initializers(graph, frame);
  read_inputs(frame);
  net_.operators.reserve(graph.node_size());
  read_nodes(graph.node(), frame, net_);
  if (model_.producer_name() == "backflow") restore_sigmoids(net_);
  for (const pb::ValueInfoProto& output : graph.output()) {
    at("output", output.name(), [&] {
      foreign_.refuse(blob_of(output.name(), frame));
      declare(output);
    });
    net_.outputs.push_back(output.name());
  }
  for (const pb::StringStringEntryProto& entry : model_.metadata_props()) {
    if (entry.key() != kEncodingsBlob) continue;
    const std::vector<uint8_t> bytes(entry.value().begin(), entry.value().end());
    net_.initializers[entry.key()] = Tensor::from({std::ssize(bytes)}, bytes);
  }
  return std::move(net_);
}

}  // namespace backflow::onnx
