// RNN, GRU and LSTM.
#include "ops/recurrent.h"

#include "ops/cell_variants.h"
#include "ops/onnx/tables.h"
#include "ops/shorthand.h"
#include "runtime/fail.h"

namespace backflow::onnx {
namespace {

using kernels::CellKind;

enum Input : uint8_t { kX, kW, kR, kB, kLengths, kStates, kPeepholes = kStates + 2 };

Value transposed(Value x, std::initializer_list<int64_t> axes) { return emit(kTranspose, {x}, {{"axes", axes}}); }

void lower_layer(Lowering& op, CellKind kind) {
  const std::string_view direction = op.args.text("direction", "forward");
  if (direction != "forward" && direction != "reverse" && direction != "bidirectional") {
    fail("the direction must be forward, reverse or bidirectional, not {}", quote(direction));
  }
  const int64_t directions = direction == "bidirectional" ? 2 : 1;
  const int64_t layout = op.args.integer("layout", 0), declared = op.args.integer("hidden_size", -1);
  if (layout != 0 && layout != 1) fail("the layout must be 0 or 1, not {}", layout);
  if (op.args.has("hidden_size") && declared < 1) fail("hidden_size must be at least 1, not {}", declared);
  const auto time_first = [&](Value x) { return layout == 0 ? x : transposed(x, {1, 0, 2}); };
  const auto constants = [&](std::initializer_list<int64_t> values) { return integers(op.graph, values); };
  const auto by_direction = [&](Value x, Value shape, const char* role) {
    return recurrent::unstack(expect_shape(x, join({constants({directions}), shape}), role), directions);
  };

  recurrent::Form form{.cell = {kind, true}, .peepholes = op.has_input(kPeepholes)};
  const Value x = time_first(expect_rank(op.input(kX), 3, "X"));
  const std::vector<Value> w = by_direction(op.input(kW), constants({-1, -1}), "W");
  const std::vector<Value> r = by_direction(op.input(kR), constants({-1, declared}), "R");
  const Value hidden = dimension(r[0], 1);
  const auto or_zeros = [&](size_t input, Value shape, const char* role) {
    if (!op.has_input(input)) return std::vector(directions, broadcast(scalar_like(x, 0), shape));
    return by_direction(input == kB ? op.input(input) : time_first(op.input(input)), shape, role);
  };
  std::vector<Value> b = or_zeros(kB, hidden * constants({int64_t{2} * form.cell.gate_count()}), "B");
  if (form.peepholes) {
    const std::vector<Value> p = by_direction(op.input(kPeepholes), hidden * constants({3}), "P");
    for (int64_t side = 0; side < directions; ++side) b[side] = join({b[side], p[side]});
  }
  // By direction: y, and the states.
  std::vector<std::vector<Value>> values(1 + form.state_count(), std::vector<Value>(directions));
  for (size_t i = 0; i < form.state_count(); ++i) {
    values[1 + i] = or_zeros(kStates + i, join({dimension(x, 1), hidden}), i == 0 ? "initial_h" : "initial_c");
  }

  for (int64_t side = 0; side < directions; ++side) {
    form.cell.kind = kind;
    recurrent::read_variant(form.cell, op.args, side, directions);
    form.reverse = side == 1 || direction == "reverse";
    const std::array states{values[1][side], values.back()[side]};
    const Node& node =
        recurrent::add_layer(form, x, w[side], r[side], b[side], std::span(states).first(form.state_count()),
                             op.has_input(kLengths) ? op.input(kLengths) : Value());
    for (size_t i = 0; i < values.size(); ++i) values[i][side] = node.outputs[i];
  }
  const Value y = recurrent::stack(values[0], 1);
  op.set(layout == 0 ? y : transposed(y, {2, 0, 1, 3}));
  for (size_t i = 1; op.has_output(i); ++i) op.set(recurrent::stack(values[i], layout), i);
}

}  // namespace

OperatorTable recurrent_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "RNN",
       .doc = "(X, W, R, [B], [sequence_lens], [initial_h]) -> (Y, [Y_h]).",
       .inputs = {3, 6},
       .outputs = {1, 2},
       .arguments = "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence",
       .lower = [](Lowering& op) { lower_layer(op, CellKind::kTanh); }},
      {.name = "GRU",
       .doc = "(X, W, R, [B], [sequence_lens], [initial_h]) -> (Y, [Y_h]).",
       .inputs = {3, 6},
       .outputs = {1, 2},
       .arguments = "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence "
                    "linear_before_reset",
       .lower =
           [](Lowering& op) {
             lower_layer(op, op.args.flag("linear_before_reset") ? CellKind::kGru : CellKind::kGruResetFirst);
           }},
      {.name = "LSTM",
       .doc = "(X, W, R, [B], [sequence_lens], [initial_h], [initial_c], [P]) -> (Y, [Y_h], [Y_c]).",
       .inputs = {3, 8},
       .outputs = {1, 3},
       .arguments = "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence "
                    "input_forget",
       .lower = [](Lowering& op) { lower_layer(op, CellKind::kLstm); }},
  };
  return kTable;
}

}  // namespace backflow::onnx
