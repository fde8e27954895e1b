#include "onnx/import/model_edits.h"

#include <algorithm>
#include <map>

#include "onnx/import/node_order.h"

namespace backflow::onnx {
namespace {

bool is_standard_node(const pb::NodeProto& node, std::string_view type) {
  return node.op_type() == type && (node.domain().empty() || node.domain() == "ai.onnx");
}

void remove_attribute(pb::NodeProto& node, std::string_view name) {
  auto& attributes = *node.mutable_attribute();
  const auto is_named = [&](const pb::AttributeProto& attribute) { return attribute.name() == name; };
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_named), attributes.end());
}

void set_is_test(pb::NodeProto& node) {
  remove_attribute(node, "is_test");
  pb::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name("is_test");
  attribute.set_type(pb::AttributeProto::INT);
  attribute.set_i(1);
}

// Whatever read a new statistic gets the stored one.
void use_stored_statistics(pb::NodeProto& norm, Nodes& before) {
  constexpr int kMean = 3;
  remove_attribute(norm, "training_mode");
  for (; norm.output_size() > 1; norm.mutable_output()->RemoveLast()) {
    const int last = norm.output_size() - 1;
    if (norm.output(last).empty()) continue;
    pb::NodeProto& copy = *before.Add();
    copy.set_op_type("Identity");
    copy.add_input(norm.input(kMean + (last - 1) % 2));
    copy.add_output(norm.output(last));
  }
}

void set_evaluation_mode(Nodes& nodes, bool has_is_test) {
  Nodes old;
  old.Swap(&nodes);
  for (pb::NodeProto& node : old) {
    for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) set_evaluation_mode(*attribute.mutable_g()->mutable_node(), has_is_test);
    }
    const bool is_dropout = is_standard_node(node, "Dropout");
    const bool is_norm = is_standard_node(node, "BatchNormalization") && node.input_size() == 5;
    if (is_dropout && node.input_size() == 3) node.mutable_input()->RemoveLast();
    if (is_norm) use_stored_statistics(node, nodes);
    if ((is_dropout || is_norm) && has_is_test) set_is_test(node);
    nodes.Add()->Swap(&node);
  }
}

}  // namespace

void store_aliases(pb::ModelProto& model, const TensorMap& weights) {
  constexpr int64_t kFirstVersionWithoutInputs = 4;  // Before it, each initializer had to be an input too.
  pb::GraphProto& graph = *model.mutable_graph();
  std::map<std::string, const pb::TensorProto*> originals;
  for (const pb::TensorProto& tensor : graph.initializer()) originals[tensor.name()] = &tensor;
  Nodes old;
  old.Swap(graph.mutable_node());
  for (pb::NodeProto& node : old) {
    const bool is_copy = is_standard_node(node, "Identity") && node.input_size() == 1 && node.output_size() == 1;
    const auto original = is_copy ? originals.find(node.input(0)) : originals.end();
    if (original != originals.end()) originals[node.output(0)] = original->second;
    if (original == originals.end() || !weights.contains(node.output(0))) {
      graph.add_node()->Swap(&node);
      continue;
    }
    (*graph.add_initializer() = *original->second).set_name(node.output(0));
    const auto is_its_input = [&](const pb::ValueInfoProto& input) { return input.name() == original->second->name(); };
    const auto input = std::find_if(graph.input().begin(), graph.input().end(), is_its_input);
    if (model.ir_version() >= kFirstVersionWithoutInputs || input == graph.input().end()) continue;
    pb::ValueInfoProto declared = *input;
    declared.set_name(node.output(0));
    graph.add_input()->Swap(&declared);
  }
}

void set_evaluation_mode(pb::ModelProto& model) {
  constexpr int64_t kFirstOpsetWithout = 7;
  const auto& opsets = model.opset_import();
  const bool has_is_test = std::none_of(opsets.begin(), opsets.end(), [](const pb::OperatorSetIdProto& opset) {
    return (opset.domain().empty() || opset.domain() == "ai.onnx") && opset.version() >= kFirstOpsetWithout;
  });
  set_evaluation_mode(*model.mutable_graph()->mutable_node(), has_is_test);
  for (pb::FunctionProto& function : *model.mutable_functions())
    set_evaluation_mode(*function.mutable_node(), has_is_test);
}

}  // namespace backflow::onnx
