// One step of Caffe2's recurrent cells, given the gates before their activations.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

Value sigmoid(Value x) { return emit(kSigmoid, {x}); }
Value tanh(Value x) { return emit(kTanh, {x}); }

// The inputs are states of the shape [1, batch, width], the gates, perhaps the lengths, and the time.
class Cell {
 public:
  Cell(const Lowering& op, size_t states, int64_t gate_count) : drops_(op.args.flag("drop_states")) {
    const bool has_lengths = op.args.flag("sequence_lengths", true);
    const size_t needed = states + (has_lengths ? 3 : 2);
    if (op.input_count() != needed) {
      fail("with sequence_lengths {} it takes {} inputs, but has {}", int{has_lengths}, needed, op.input_count());
    }
    state_ = expect_shape(op.input(states - 1), integers(op.graph, {1, -1, -1}), "the state");
    const Value shape = shape_of(state_) * integers(op.graph, {1, 1, gate_count});
    gates_ = &op.graph.add(kSplit, {expect_shape(op.input(states), shape, "the gates")}, {{"axis", 2}}, gate_count);
    if (!has_lengths) return;
    const Value lengths = expect_shape(as_vector(op.input(states + 1)), dimension(state_, 1), "the lengths");
    running_ = unsqueeze(less(as_scalar(op.input(states + 2)), lengths), 1);
  }

  // The last of the states.
  Value state() const { return state_; }
  Value gate(size_t i) const { return gates_->outputs[i]; }

  // A sequence that has ended keeps its state, or drops it.
  Value advance(Value before, Value after) const {
    return !running_ ? after : select(running_, after, drops_ ? scalar_like(before, 0) : before);
  }

 private:
  bool drops_;
  Value state_;
  const Node* gates_;
  Value running_;
};

void lstm_unit(Lowering& op) {
  const Cell cell(op, 2, 4);
  const Value kept = sigmoid(cell.gate(1) + op.args.real("forget_bias", 0)) * cell.state();
  const Value candidate = tanh(cell.gate(3));
  const Value memory = kept + sigmoid(cell.gate(0)) * candidate;
  const Value shown = sigmoid(cell.gate(2));
  const Value hidden = expect_shape(op.input(0), shape_of(cell.state()), "the hidden state");
  op.set(cell.advance(hidden, shown * tanh(memory)));
  op.set(cell.advance(cell.state(), memory), 1);
}

void gru_unit(Lowering& op) {
  const Cell cell(op, 1, 3);
  const Value update = sigmoid(cell.gate(1));
  const Value candidate = tanh(cell.gate(2));
  const Value fresh = candidate * affine(update, -1, 1);
  op.set(cell.advance(cell.state(), cell.state() * update + fresh));
}

}  // namespace

OperatorTable recurrent_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "LSTMUnit",
       .doc = "(h, c, gates, [lengths], time) -> (h, c). The gates are input, forget, output and candidate.",
       .inputs = {4, 5},
       .outputs = 2,
       .arguments = "forget_bias sequence_lengths drop_states",
       .lower = lstm_unit},
      {.name = "GRUUnit",
       .doc = "(h, gates, [lengths], time). The gates are reset (which is not read), update and candidate.",
       .inputs = {3, 4},
       .arguments = "sequence_lengths drop_states forget_bias",
       .lower = gru_unit},
  };
  return kTable;
}

}  // namespace backflow::caffe2
