#include "train/model.h"

#include <set>

namespace backflow {
namespace {

// Inputs that hold floats but are not learned by gradient.
constexpr std::pair<std::string_view, size_t> kUntrainedInputs[] = {
    {"SpatialBN", 3},
    {"SpatialBN", 4},
    {"SoftmaxWithLoss", 2},
};

}  // namespace

std::vector<std::string> trained_by_default(const Net& net, const TensorMap& parameters) {
  std::set<std::string_view> untrained;
  for_each_operator(net, [&](const Operator& op) {
    for (const auto& [type, input] : kUntrainedInputs) {
      if (op.domain.empty() && op.type == type && input < op.inputs.size()) untrained.insert(op.inputs[input]);
    }
  });
  std::vector<std::string> names;
  for (const auto& [name, tensor] : parameters) {
    if (is_float(tensor.dtype()) && !untrained.contains(name)) names.push_back(name);
  }
  return names;
}

void declare_inputs(Net& net, const Workspace& workspace, const std::vector<std::string>& names) {
  std::set<std::string> declared(net.inputs.begin(), net.inputs.end());
  for (const std::string& name : names) {
    if (workspace.has(name) && declared.insert(name).second) net.inputs.push_back(name);
  }
}

Net in_evaluation_mode(Net net) {
  for_each_operator(net, [](Operator& op) {
    if (!op.domain.empty() || (op.type != "Dropout" && op.type != "SpatialBN")) return;
    std::erase_if(op.arguments, [](const Argument& argument) { return argument.name == "is_test"; });
    op.arguments.emplace_back("is_test", 1);
    // The mask and the statistics are written only in training.
    if (op.outputs.size() > 1) op.outputs.resize(1);
  });
  return net;
}

Net init_net(const TensorMap& parameters) {
  Net net{.name = "init"};
  for (const auto& [name, tensor] : parameters) {
    if (tensor.dtype() == DType::kFloat32) {  // Spelt so that Caffe2 can run it too.
      const std::vector<int64_t> dims(tensor.shape().begin(), tensor.shape().end());
      net.add("GivenTensorFill", {}, {name}, {{"shape", dims}, {"values", tensor.to_vector<float>()}});
    } else {
      net.add("Constant", {}, {name}, {{"value", tensor}}).domain = "backflow";
    }
  }
  return net;
}

}  // namespace backflow
