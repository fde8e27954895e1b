// Whole recurrent layers and packed sequences, which Caffe2 lacks. They follow PyTorch; see docs/recurrent.md.
#include "ops/caffe2/tables.h"
#include "ops/recurrent.h"
#include "ops/searching.h"
#include "ops/shorthand.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

using kernels::CellKind;

// For any rank from 2 on.
Value swap_time_and_batch(Value x) {
  const Value cube = reshape(x, join({dimensions(x, 0, 2), as_count(emit(kReduceProd, {dimensions(x, 2)}))}));
  const Value swapped = emit(kTranspose, {cube}, {{"axes", {1, 0, 2}}});
  return reshape(swapped, join({dimension(x, 1), dimension(x, 0), dimensions(x, 2)}));
}

// The rank of each sequence, given the sequence of each rank.
Value inverse_order(Value order, Value batch) {
  order = expect_shape(order, batch, "the order");
  const Value ranks = emit(kTopPlaces, {order, batch}, {{"smallest", 1}});
  const Value is_whole = equal(gather(order, ranks, 0), cast_like(count_to(as_scalar(batch)), order));
  return require(ranks, is_whole, "the order must name each sequence once");
}

void pack_padded(Lowering& op) {
  Value x = op.args.flag("batch_first") ? swap_time_and_batch(op.input(0)) : op.input(0);
  Value lengths = op.input(1);
  if (op.has_output(2)) {
    lengths = expect_shape(lengths, dimension(x, 1), "the lengths");
    const Value order = emit(kTopPlaces, {lengths, shape_of(lengths)});
    x = gather(x, order, 1);
    lengths = gather(lengths, order, 0);
    op.set(order, 2);
  }
  const Node& pack = op.graph.add(kPack, {x, lengths}, {}, 2);
  op.set(pack.outputs[0]);
  op.set(pack.outputs[1], 1);
}

void pad_packed(Lowering& op) {
  std::vector<Value> inputs{op.input(0), op.input(1)};
  if (op.has_input(3)) inputs.push_back(op.input(3));
  if (op.args.has("total_length")) inputs.push_back(integers(op.graph, {op.args.integer("total_length")}));
  if (inputs.size() > 3) fail("the total length is given both as an input and as an argument");
  const Node& unpack = op.graph.add(kUnpack, inputs, {}, 2);
  Value x = unpack.outputs[0], lengths = unpack.outputs[1];
  if (const double filler = op.args.real("padding_value", 0); filler != 0)
    x = recurrent::fill_padding(x, lengths, filler);
  if (op.has_input(2)) {
    const Value ranks = inverse_order(op.input(2), shape_of(lengths));
    x = gather(x, ranks, 1);
    lengths = gather(lengths, ranks, 0);
  }
  op.set(op.args.flag("batch_first") ? swap_time_and_batch(x) : x);
  op.set(lengths, 1);
}

bool drops_out(Args args) {
  return args.real("dropout", 0) > 0 && args.integer("num_layers", 1) > 1 && !args.flag("is_test");
}

// The inputs are x, the parameters of each layer and direction, perhaps the states, and what tells the lengths.
class Stack {
 public:
  Stack(Lowering& op, CellKind kind)
      : op_(op),
        form_{.cell = {kind}, .packed = op.args.flag("packed")},
        directions_(op.args.flag("bidirectional") ? 2 : 1),
        per_unit_(op.args.flag("bias", true) ? 4 : 2) {
    const int64_t layers = op.args.integer("num_layers", 1);
    if (layers < 1 || layers > kMany) fail("num_layers must be at least 1, and fit its inputs, but is {}", layers);
    layers_ = layers;
    const size_t parameters = units() * per_unit_, states = op.args.flag("initial_state") ? form_.state_count() : 0;
    const size_t rest = 1 + parameters + states, least = rest + (form_.packed ? 1 : 0);
    if (op.input_count() < least || op.input_count() > least + 1) {
      fail("with these arguments it takes x, {} parameters, {} initial states and {}, but has {} inputs", parameters,
           states, form_.packed ? "batch_sizes, and perhaps the order" : "perhaps the lengths", op.input_count());
    }
    given_states_ = op.inputs().subspan(1 + parameters, states);
    if (op.has_input(rest)) lengths_ = op.input(rest);
    if (op.has_input(rest + 1)) order_ = op.input(rest + 1);

    const double ratio = op.args.real("dropout", 0);
    if (!(ratio >= 0 && ratio < 1)) fail("dropout must be at least 0 and below 1, not {}", ratio);
    if (ratio > 0 && !op.args.has("is_test")) fail("with dropout it needs the argument is_test");
    if (form_.packed && op.args.flag("batch_first"))
      fail("packed data has no batch axis: give batch_first to PackPadded");
  }

  void lower() {
    const bool batch_first = op_.args.flag("batch_first");
    Value x = form_.packed ? op_.input(0) : expect_rank(op_.input(0), 3, "padded data");
    if (batch_first) x = emit(kTranspose, {x}, {{"axes", {1, 0, 2}}});
    const Value batch =
        form_.packed ? as_count(gather(lengths_, constant(op_.graph, Tensor::scalar<int64_t>(0)), 0)) : dimension(x, 1);
    const Value ranks = order_ ? inverse_order(order_, batch) : Value();
    start_states(x, batch);

    std::vector<Value> masks;
    for (size_t layer = 0; layer < layers_; ++layer) {
      if (layer == 1 && drops_out(op_.args)) masks = draw_masks(x);
      if (!masks.empty()) x = x * masks[layer - 1];
      std::vector<Value> halves(directions_);
      for (size_t side = 0; side < directions_; ++side) halves[side] = run_unit(layer * directions_ + side, x);
      x = directions_ == 1 ? halves[0] : join(halves, -1);
    }
    op_.set(batch_first ? emit(kTranspose, {x}, {{"axes", {1, 0, 2}}}) : x);
    for (size_t i = 0; op_.has_output(1 + i); ++i) {
      const Value last = recurrent::stack(states_[i], 0);
      op_.set(ranks ? gather(last, ranks, 1) : last, 1 + i);
    }
  }

 private:
  // A unit is one direction of one layer.
  size_t units() const { return layers_ * directions_; }
  Value parameter(size_t unit, size_t i) const { return op_.input(1 + unit * per_unit_ + i); }

  void start_states(Value x, Value batch) {
    const Value shape = join({batch, dimension(expect_rank(parameter(0, 1), 2, "the recurrent weight"), 1)});
    if (given_states_.empty()) states_.fill(std::vector(units(), broadcast(scalar_like(x, 0), shape)));
    for (size_t i = 0; i < given_states_.size(); ++i) {
      const Value whole = join({integers(op_.graph, {static_cast<int64_t>(units())}), shape});
      const Value state = expect_shape(given_states_[i], whole, "the initial state");
      states_[i] = recurrent::unstack(order_ ? gather(state, order_, 1) : state, units());
    }
  }

  // An operator has one random key, so one draw serves all layers.
  std::vector<Value> draw_masks(Value y) const {
    const Value shape = join({integers(op_.graph, {static_cast<int64_t>(layers_) - 1}), shape_of(y)});
    const Value ratio = scalar_like(y, op_.args.real("dropout"));
    return recurrent::unstack(emit(kDropoutMask, {op_.random_key(), shape, ratio}), layers_ - 1);
  }

  Value run_unit(size_t unit, Value x) {
    const Value w = parameter(unit, 0), r = parameter(unit, 1), gates = dimension(r, 0);
    const auto bias = [&](size_t i) {
      return i < per_unit_ ? expect_shape(parameter(unit, i), gates, "a bias") : broadcast(scalar_like(x, 0), gates);
    };
    std::vector<Value> states(form_.state_count());
    for (size_t i = 0; i < states.size(); ++i) states[i] = states_[i][unit];
    form_.reverse = unit % directions_ == 1;
    const Node& node = recurrent::add_layer(form_, x, w, r, join({bias(2), bias(3)}), states, lengths_);
    for (size_t i = 0; i < states.size(); ++i) states_[i][unit] = node.outputs[1 + i];
    return node.output();
  }

  Lowering& op_;
  recurrent::Form form_;
  size_t layers_ = 0, directions_, per_unit_;
  ValueList given_states_;
  Value lengths_, order_;                     // `lengths_` holds the batch sizes of packed data
  std::array<std::vector<Value>, 2> states_;  // by unit: first the initial ones, and then the last
};

void elman(Lowering& op) {
  const std::string_view name = op.args.text("nonlinearity", "tanh");
  if (name != "tanh" && name != "relu") fail("the nonlinearity must be tanh or relu, not {}", quote(name));
  Stack(op, name == "tanh" ? CellKind::kTanh : CellKind::kRelu).lower();
}

}  // namespace

OperatorTable recurrent_layer_operators() {
  static constexpr std::string_view kElmanArguments =
      "nonlinearity num_layers bidirectional bias initial_state packed batch_first dropout is_test";
  static constexpr std::string_view kArguments = kElmanArguments.substr(kElmanArguments.find(' ') + 1);
  static constexpr OperatorType kTable[]{
      {.name = "Elman",
       .doc = "(x, parameters..., [h], [lengths | batch_sizes, [order]]) -> (y, [h]): layers as in PyTorch's RNN.",
       .inputs = {3, kMany},
       .outputs = {1, 2},
       .arguments = kElmanArguments,
       .lower = elman,
       .is_random = drops_out},
      {.name = "LSTM",
       .doc = "(x, parameters..., [h, c], [lengths | batch_sizes, [order]]) -> (y, [h, [c]]): layers as in PyTorch.",
       .inputs = {3, kMany},
       .outputs = {1, 3},
       .arguments = kArguments,
       .lower = [](Lowering& op) { Stack(op, CellKind::kLstm).lower(); },
       .is_random = drops_out},
      {.name = "GRU",
       .doc = "(x, parameters..., [h], [lengths | batch_sizes, [order]]) -> (y, [h]): layers as in PyTorch.",
       .inputs = {3, kMany},
       .outputs = {1, 2},
       .arguments = kArguments,
       .lower = [](Lowering& op) { Stack(op, CellKind::kGru).lower(); },
       .is_random = drops_out},
      {.name = "PackPadded",
       .doc = "(x, lengths) -> (data, batch_sizes, [order]): drops the padding. With `order`, it sorts by length.",
       .inputs = 2,
       .outputs = {2, 3},
       .arguments = "batch_first",
       .lower = pack_padded},
      {.name = "PadPacked",
       .doc = "(data, batch_sizes, [order, [total_length]]) -> (x, [lengths]): undoes PackPadded.",
       .inputs = {2, 4},
       .outputs = {1, 2},
       .arguments = "batch_first total_length padding_value",
       .lower = pad_packed},
  };
  return kTable;
}

}  // namespace backflow::caffe2
