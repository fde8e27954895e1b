// The rule for a recurrent layer that recurrent_passes.h has left: padded, float32, and of a known hidden size.
#include <numeric>

#include "onnx/export/rules.h"
#include "ops/recurrent.h"

namespace backflow::onnx_export {
namespace {

using kernels::Cell;
using kernels::CellKind;

// With an axis for the direction, and each of the `runs` of gates along the first axis in ONNX's order.
Wire parameter(Wire x, const Cell& cell, int64_t runs) {
  if (cell.onnx_order || cell.gate_count() == 1) return unsqueeze(x, {0});
  const Cell wanted{cell.kind, true, cell.hidden};
  List rows(runs * cell.gates_size());
  for (int64_t first = 0; first < std::ssize(rows); first += cell.gates_size()) {
    for (int gate = 0; gate < cell.gate_count(); ++gate) {
      std::iota(&rows[first + wanted.gate(gate)], &rows[first + wanted.gate(gate)] + cell.hidden,
                first + cell.gate(gate));
    }
  }
  return unsqueeze(gather(x, x.builder().integers(rows)), {0});
}

Arguments attributes_of(const recurrent::Form& form) {
  Arguments attributes{{"hidden_size", form.cell.hidden}};
  if (form.reverse) attributes.emplace_back("direction", "reverse");
  if (form.cell.kind == CellKind::kGru) attributes.emplace_back("linear_before_reset", 1);
  if (form.cell.kind == CellKind::kRelu) attributes.emplace_back("activations", std::vector<std::string>{"Relu"});
  return attributes;
}

void layer(Translation& node) {
  recurrent::Form form = recurrent::Form::of(node.args);
  form.cell.hidden = node.shape(recurrent::kR)[1];
  const Cell& cell = form.cell;
  const Wire lengths = node.input_count() > form.lengths_input() ? node.inputs().back() : Wire();
  const Wire b = node.input(recurrent::kB);
  const int64_t biases = 2 * cell.gates_size();

  Wires inputs{node.input(recurrent::kX), parameter(node.input(recurrent::kW), cell, 1),
               parameter(node.input(recurrent::kR), cell, 1),
               parameter(form.peepholes ? slice(b, 0, biases) : b, cell, 2),
               lengths ? cast(lengths, DType::kInt32) : Wire()};
  for (size_t i = recurrent::kStates; i < form.lengths_input(); ++i) inputs.push_back(unsqueeze(node.input(i), {0}));
  if (form.peepholes) inputs.push_back(unsqueeze(slice(b, biases, kLastPlace), {0}));
  const std::string_view type = cell.is_lstm() ? "LSTM" : cell.is_gru() ? "GRU" : "RNN";
  const Wires outputs =
      node.build.add(type, inputs, attributes_of(form), std::vector(1 + form.state_count(), DType::kFloat32));

  node.set(op("Squeeze", {outputs[0], node.build.integers({1})}));
  for (size_t i = 1; i < outputs.size(); ++i) {
    const Wire last = op("Squeeze", {outputs[i], node.build.integers({0})});
    // ONNX Runtime gives an empty sequence zeros, not its initial state.
    node.set(lengths ? where(unsqueeze(is_positive(lengths), {1}), last, node.input(recurrent::kStates + i - 1)) : last,
             i);
  }
  // Nothing reads the records, since each RecurrentGradient has been expanded.
  node.set(node.build.constant(Tensor::zeros(DType::kFloat32, {0, 0})), outputs.size());
}

constexpr RuleRow kRecurrentRules[]{{kRecurrent, layer}};

}  // namespace

RuleTable recurrent_rules() { return kRecurrentRules; }

}  // namespace backflow::onnx_export
