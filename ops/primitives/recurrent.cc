// One recurrent layer in one direction, and its gradient.
#include "ops/recurrent.h"

#include <algorithm>

#include "kernels/recurrent.h"
#include "ops/cell_variants.h"
#include "ops/recurrent_loop.h"
#include "ops/reverse/pull_back.h"
#include "ops/shorthand.h"
#include "ops/type_rules.h"

namespace backflow {
namespace recurrent {
namespace {

// In the order of kernels::CellKind.
constexpr std::array<std::string_view, 5> kCellNames{"tanh", "relu", "lstm", "gru", "gru_reset_first"};

int64_t times(int64_t dim, int64_t factor) {
  return dim == kUnknownDim || factor == kUnknownDim ? kUnknownDim : Shape{dim, factor}.size();
}

// The shapes of a layer, from the first `count` inputs of a node. The values of the lengths play no part, so new ones
// need no new plan.
struct Shapes {
  Shapes(const Inference& node, const Form& form, size_t count) {
    const size_t floats = form.lengths_input();
    require_float(node, kX);
    require_same_dtype(node, floats);
    const int rank = form.packed ? 2 : 3;
    require(node, kX, unknown_shape(rank), form.packed ? "packed data" : "padded data");
    require(node, kR, unknown_shape(2), "the recurrent weight");
    require(node, kStates, unknown_shape(2), "the initial state");

    const int64_t hidden = node.shape(kR)[1], gates = form.cell.gate_count();
    if (hidden == 0) fail("the hidden size must be at least 1");
    require(node, kR, {times(hidden, gates), hidden}, "the recurrent weight");
    require(node, kW, {times(hidden, gates), node.shape(kX)[rank - 1]}, "the input weight");
    require(node, kB, {times(hidden, 2 * gates + (form.peepholes ? 3 : 0))}, "the biases together");
    state = {form.packed ? node.shape(kStates)[0] : node.shape(kX)[1], hidden};
    for (size_t i = kStates; i < floats; ++i) require(node, i, state, "the initial state");
    if (count > floats) {
      require_integer(node, floats, form.packed ? "batch sizes" : "lengths");
      require(node, floats, {form.packed ? kUnknownDim : state[0]}, form.packed ? "batch_sizes" : "the lengths");
    }
    y = sub_shape(node.shape(kX), 0, rank - 1) + Shape{hidden};
    records = {product(y, 0, rank - 1), times(hidden, form.cell.record_blocks())};
  }

  static void require(const Inference& node, size_t input, const Shape& shape, std::string_view role) {
    if (shapes_agree(node.shape(input), shape)) return;
    fail("{} must be {}, not {}", role, to_string(Type::tensor(node.dtype(input), shape)),
         to_string(node.input(input)));
  }

  Shape y, state, records;
};

void infer_layer(Inference& node) {
  const Form form = Form::of(node.args);
  form.check_counts(node.input_count(), node.output_count());
  const Shapes shapes(node, form, node.input_count());
  node.set(node.dtype(kX), shapes.y);
  for (size_t i = 1; i <= form.state_count(); ++i) node.set(node.dtype(kX), shapes.state, i);
  node.set(node.dtype(kX), shapes.records, node.output_count() - 1);
}

void infer_recurrent_gradient(Inference& node) {
  const Form form = Form::of(node.args);
  const size_t count = node.input_count() - form.gradient_extras();
  const std::span<const int64_t> wanted = form.checked_wanted(node.args, count, node.output_count());
  const Shapes shapes(node, form, count);
  for (size_t i = count; i < node.input_count(); ++i) {
    if (node.dtype(i) != node.dtype(kX)) fail("the records and the gradients must have the element type of the data");
    Shapes::require(node, i,
                    i == count       ? shapes.records
                    : i == count + 1 ? shapes.y
                                     : shapes.state,
                    i == count ? "the records" : "a gradient");
  }
  for (size_t i = 0; i < wanted.size(); ++i) node.set(node.dtype(kX), node.shape(wanted[i]), i);
}

// What the fast kernels know in advance about the first `count` inputs.
class Prepared {
 public:
  Prepared(const Inference& node, size_t count)
      : form_(Form::of(node.args)), x_(node.shape(kX)), batch_(node.shape(kStates)[0]) {
    form_.cell.hidden = node.shape(kR)[1];
    if (count > form_.lengths_input()) lengths_ = Type::tensor(node.dtype(count - 1), node.shape(count - 1));
  }

  bool is_fast(DType dtype) const {
    const bool reads_lengths =
        !lengths_.is_tensor() || lengths_.dtype == DType::kInt32 || lengths_.dtype == DType::kInt64;
    return dtype == DType::kFloat32 && !form_.peepholes && reads_lengths && x_.size() > 0;
  }

  const kernels::Schedule& schedule(const Operands& data) const {
    thread_local kernels::Schedule schedule;
    thread_local std::vector<int64_t> widened;
    std::optional<std::span<const int64_t>> lengths;
    if (const size_t input = form_.lengths_input(); lengths_.is_static(DType::kInt32)) {
      widened.assign(data.in<int32_t>(input), data.in<int32_t>(input) + lengths_.shape[0]);
      lengths = widened;
    } else if (lengths_.is_tensor()) {
      lengths.emplace(data.in<int64_t>(input), lengths_.shape[0]);
    }
    plan(schedule, form_, x_, batch_, lengths);
    return schedule;
  }

  kernels::RecurrentInputs inputs(const Operands& data) const {
    return {.cell = form_.cell,
            .width = x_[x_.rank() - 1],
            .x = data.in(kX),
            .w = data.in(kW),
            .r = data.in(kR),
            .b = data.in(kB),
            .states = {data.in(kStates), data.in(form_.lengths_input() - 1)}};
  }

 private:
  Form form_;
  Shape x_;
  int64_t batch_;
  Type lengths_;
};

Kernel prepare_layer(const Inference& node) {
  const Prepared layer(node, node.input_count());
  if (!layer.is_fast(node.dtype(kX))) return {};
  return [layer, last = node.output_count() - 1](const Operands& data) {
    kernels::recurrent(layer.schedule(data), layer.inputs(data),
                       {.y = data.out(), .states = {data.out(1), data.out(last - 1)}, .records = data.out(last)});
  };
}

Kernel prepare_recurrent_gradient(const Inference& node) {
  const size_t count = node.input_count() - Form::of(node.args).gradient_extras();
  const Prepared layer(node, count);
  if (!layer.is_fast(node.dtype(kX))) return {};
  const Shape wanted(node.args.integers("wanted"));
  return [layer, count, wanted, last = node.input_count() - 1](const Operands& data) {
    std::array<float*, kStates + 2> to{};
    for (int i = 0; i < wanted.rank(); ++i) to[wanted[i]] = data.out(i);
    kernels::recurrent_gradient(layer.schedule(data), layer.inputs(data),
                                {.records = data.in(count),
                                 .dy = data.in(count + 1),
                                 .dlast = {data.in(count + 2), data.in(last)},
                                 .dx = to[kX],
                                 .dw = to[kW],
                                 .dr = to[kR],
                                 .db = to[kB],
                                 .dstates = {to[kStates], to[kStates + 1]}});
  };
}

void layer_gradient(Backward& back) {
  const Form form = Form::of(back.args);
  const size_t results = 1 + form.state_count();
  form.check_counts(back.input_count(), back.node.outputs.size());
  std::vector<int64_t> wanted;
  for (size_t i = 0; i < form.lengths_input(); ++i) {
    if (back.wants(i)) wanted.push_back(static_cast<int64_t>(i));
  }
  if (wanted.empty()) return;
  std::vector<Value> inputs(back.node.inputs.begin(), back.node.inputs.end());
  inputs.push_back(back.output(results));
  const std::vector<Value> gradients = dense_gradients(back, results);
  inputs.insert(inputs.end(), gradients.begin(), gradients.end());
  Arguments arguments = form.arguments();
  arguments.emplace_back("wanted", wanted);
  const Node& node = inputs[0].graph().add(kRecurrentGradient, inputs, std::move(arguments), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) back.give(wanted[i], node.outputs[i]);
}

}  // namespace

Form Form::of(Args args) {
  const std::string_view name = args.text("cell");
  const auto found = std::ranges::find(kCellNames, name);
  if (found == kCellNames.end()) fail("the cell must be tanh, relu, lstm, gru or gru_reset_first, not {}", quote(name));
  Form form{.cell = {static_cast<kernels::CellKind>(found - kCellNames.begin()), args.flag("onnx_order")},
            .reverse = args.flag("reverse"),
            .packed = args.flag("packed"),
            .peepholes = args.flag("peepholes")};
  if (form.peepholes && !form.cell.is_lstm()) fail("only an LSTM has peepholes");
  read_variant(form.cell, args);
  return form;
}

Arguments Form::arguments() const {
  Arguments arguments;
  arguments.emplace_back("cell", std::string(kCellNames[static_cast<size_t>(cell.kind)]));
  if (cell.onnx_order) arguments.emplace_back("onnx_order", 1);
  if (reverse) arguments.emplace_back("reverse", 1);
  if (packed) arguments.emplace_back("packed", 1);
  if (peepholes) arguments.emplace_back("peepholes", 1);
  write_variant(cell, arguments);
  return arguments;
}

void Form::check_counts(size_t inputs, size_t outputs) const {
  if (inputs != lengths_input() + 1 && (packed || inputs != lengths_input()))
    fail("its inputs do not fit its arguments");
  if (outputs != 2 + state_count()) fail("this cell has {} outputs, not {}", 2 + state_count(), outputs);
}

std::span<const int64_t> Form::checked_wanted(Args args, size_t layer_inputs, size_t outputs) const {
  check_counts(layer_inputs, 2 + state_count());
  const std::span<const int64_t> wanted = args.integers("wanted");
  if (wanted.size() != outputs || wanted[0] < 0 || std::cmp_greater_equal(wanted.back(), lengths_input()) ||
      std::ranges::adjacent_find(wanted, std::greater_equal()) != wanted.end()) {
    fail("`wanted` must name a float input for each output, in rising order");
  }
  return wanted;
}

const Node& add_layer(const Form& form, Value x, Value w, Value r, Value b, ValueList states, Value lengths) {
  std::vector<Value> inputs{x, w, r, b};
  inputs.insert(inputs.end(), states.begin(), states.end());
  if (lengths) inputs.push_back(lengths);
  return x.graph().add(kRecurrent, inputs, form.arguments(), 2 + states.size());
}

void plan(kernels::Schedule& schedule, const Form& form, const Shape& x, int64_t batch,
          std::optional<std::span<const int64_t>> lengths) {
  thread_local std::vector<int64_t> whole;
  if (!lengths) {
    whole.assign(batch, x[0]);
    lengths = whole;
  }
  if (!form.packed) return schedule.plan_padded(x[0], *lengths, form.reverse);
  schedule.plan_packed(x[0], *lengths, form.reverse);
  if (schedule.batch() != batch) fail("the state is for {} sequences, but there are {}", batch, schedule.batch());
}

std::vector<Value> unstack(Value x, size_t count) {
  std::vector<Value> parts{x};
  if (count > 1) {
    const Values& pieces = x.graph().add(kSplit, {x}, {{"axis", 0}}, count).outputs;
    parts.assign(pieces.begin(), pieces.end());
  }
  for (Value& part : parts) part = emit(kSqueeze, {part, integers(x.graph(), {0})});
  return parts;
}

Value stack(ValueList parts, int64_t axis) {
  std::vector<Value> raised(parts.begin(), parts.end());
  for (Value& part : raised) part = unsqueeze(part, axis);
  return raised.size() == 1 ? raised[0] : join(raised, axis);
}

}  // namespace recurrent

constinit const Primitive kRecurrent{
    .name = "Recurrent",
    .doc =
        "(x, w, r, b, h, [c], [lengths]) -> (y, h, [c], records): one layer in one direction. If `packed`, it takes "
        "batch sizes in place of lengths. The records are for RecurrentGradient, and count as constants.",
    .inputs = {5, 7},
    .outputs = {3, 4},
    .arguments =
        "cell onnx_order reverse packed peepholes activations activation_alpha activation_beta clip input_forget",
    .traits = kFallible,
    .infer = recurrent::infer_layer,
    .reference = recurrent::reference,
    .prepare = recurrent::prepare_layer,
    .gradient = recurrent::layer_gradient,
};

constinit const Primitive kRecurrentGradient{
    .name = "RecurrentGradient",
    .doc = "(the inputs of a Recurrent, its records, dy, dh, [dc]): the gradients of the inputs that are `wanted`.",
    .inputs = {8, 11},
    .outputs = {1, 6},
    .arguments =
        "cell onnx_order reverse packed peepholes activations activation_alpha activation_beta clip input_forget "
        "wanted",
    .traits = kFallible,
    .infer = recurrent::infer_recurrent_gradient,
    .reference = recurrent::reference_gradient,
    .prepare = recurrent::prepare_recurrent_gradient,
    .gradient =
        [](Backward& back) {
          differentiate_as(back,
                           [&](ValueList inputs) { return recurrent::write_gradient_as_loops(back.node, inputs); });
        },
};

PrimitiveTable recurrent_primitives() {
  static constexpr std::array kTable{&kRecurrent, &kRecurrentGradient};
  return kTable;
}

}  // namespace backflow
