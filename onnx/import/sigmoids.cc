#include "onnx/import/sigmoids.h"

#include <cmath>
#include <unordered_map>

#include "controlflow/constructs.h"

namespace backflow::onnx {

void restore_sigmoids(Net& net) {
  constexpr double kRoundsToOne = 20;
  std::unordered_map<std::string_view, const Operator*> makers;
  const auto made_by = [&](const std::string& blob, std::string_view type, size_t input_count) {
    const auto found = makers.find(blob);
    const bool fits =
        found != makers.end() && found->second->type == type && found->second->inputs.size() == input_count;
    return fits ? found->second : nullptr;
  };
  const auto number_in = [&](const std::string& blob) -> double {
    const Operator* op = made_by(blob, "Constant", 0);
    const Tensor* value =
        op == nullptr || op->arguments.empty() ? nullptr : std::get_if<Tensor>(&op->arguments[0].value);
    return value != nullptr && value->rank() == 0 ? value->item<double>() : NAN;
  };
  for_each_operator(net, [&](Operator& op) {
    if (op.outputs.size() == 1) makers[op.outputs[0]] = &op;
    if (op.type != "Div" || op.inputs.size() != 2) return;
    const Operator* odds = made_by(op.inputs[0], "Exp", 1);
    const Operator* sum = made_by(op.inputs[1], "Add", 2);
    if (odds == nullptr || sum == nullptr || sum->inputs[0] != op.inputs[0] || number_in(sum->inputs[1]) != 1) return;
    const Operator* capped = made_by(odds->inputs[0], "Min", 2);
    if (capped == nullptr || !(number_in(capped->inputs[1]) >= kRoundsToOne)) return;
    op.type = "Sigmoid";
    op.inputs = {capped->inputs[0]};
  });
}

}  // namespace backflow::onnx
