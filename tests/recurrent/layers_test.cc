#include <backflow/io.h>
#include <backflow/onnx.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "controlflow/lift.h"
#include "controlflow/writer.h"
#include "ops/cell_variants.h"
#include "ops/recurrent_loop.h"
#include "tests/kernels/harness.h"
#include "tests/recurrent/stacks.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;
using Reals = std::vector<double>;
constexpr int64_t kHidden = Stack::kHidden;

// PyTorch's definitions, on one sequence at a time. It shares nothing with the library.
class Textbook {
 public:
  Textbook(const Stack& stack, TensorMap inputs, int64_t batch)
      : stack_(stack), inputs_(std::move(inputs)), batch_(batch), lengths_(batch, Stack::kSteps) {
    if (inputs_.contains("lengths")) lengths_ = inputs_.at("lengths").to_vector<int64_t>();
    if (stack.drops_out) draw_masks();
  }

  TensorMap outputs() const {
    const int64_t steps = stack_.is_packed() ? std::ranges::max(lengths_) : Stack::kSteps;
    const Shape states{stack_.layers * stack_.directions, batch_, kHidden};
    const Reals x = read("x");
    Reals y(steps * batch_ * width());
    std::array last{stack_.has_state ? read("h0") : Reals(states.size()), Reals(states.size())};
    if (inputs_.contains("c0")) last[1] = read("c0");
    for (int64_t n = 0; n < batch_; ++n) {
      const auto place = [&](int64_t t, int64_t extent) {
        return stack_.batch_first ? n * extent + t : t * batch_ + n;
      };
      std::vector<Reals> rows(lengths_[n]);
      for (int64_t t = 0; t < lengths_[n]; ++t) {
        const double* row = &x[place(t, Stack::kSteps) * Stack::kWidth];
        rows[t].assign(row, row + Stack::kWidth);
      }
      for (int64_t layer = 0; layer < stack_.layers; ++layer) rows = run_layer(layer, n, rows, last);
      for (int64_t t = 0; t < lengths_[n]; ++t) std::ranges::copy(rows[t], &y[place(t, steps) * width()]);
    }
    const Shape shape = stack_.batch_first ? Shape{batch_, steps, width()} : Shape{steps, batch_, width()};
    return {{"y", Tensor::from(shape, y)}, {"h", Tensor::from(states, last[0])}, {"c", Tensor::from(states, last[1])}};
  }

 private:
  int64_t width() const { return stack_.directions * kHidden; }
  Reals read(const std::string& name) const { return inputs_.at(name).to_vector<double>(); }

  // Among the rows that the layers work on.
  int64_t row_of(int64_t t, int64_t n) const {
    if (!stack_.is_packed()) return t * batch_ + n;
    int64_t row = 0;
    for (int64_t m = 0; m < batch_; ++m) {
      const bool is_before = lengths_[m] > lengths_[n] || (lengths_[m] == lengths_[n] && m < n);
      row += std::min(lengths_[m], t) + (is_before ? 1 : 0);
    }
    return row;
  }

  // A Dropout that comes first in its net makes the same draws.
  void draw_masks() {
    for (const int64_t length : lengths_) rows_ += stack_.is_packed() ? length : Stack::kSteps;
    Net net;
    net.add("Dropout", {"ones"}, {"masks"}, {{"ratio", Stack::kDropout}, {"is_test", 0}});
    const Tensor ones = Tensor::full(DType::kFloat32, {stack_.layers - 1, rows_, width()}, 1);
    masks_ = interpreted(net, {{"ones", ones}}, {"masks"}).at("masks").to_vector<double>();
  }

  std::vector<Reals> run_layer(int64_t layer, int64_t n, const std::vector<Reals>& rows,
                               std::array<Reals, 2>& last) const {
    std::vector<Reals> results(rows.size());
    for (int64_t side = 0; side < stack_.directions; ++side) {
      const int64_t unit = layer * stack_.directions + side, own = (unit * batch_ + n) * kHidden;
      for (int64_t i = 0; i < lengths_[n]; ++i) {
        const int64_t t = side == 0 ? i : lengths_[n] - 1 - i;
        Reals x = rows[t];
        for (int64_t j = 0; j < width() && layer > 0 && stack_.drops_out; ++j) {
          x[j] *= masks_[((layer - 1) * rows_ + row_of(t, n)) * width() + j];
        }
        step(std::to_string(unit), x, &last[0][own], &last[1][own]);
        results[t].insert(results[t].end(), &last[0][own], &last[0][own] + kHidden);
      }
    }
    return results;
  }

  Reals linear(const std::string& weight, const std::string& bias, const Reals& x) const {
    const Reals w = read(weight);
    Reals y = stack_.has_bias ? read(bias) : Reals(w.size() / x.size());
    for (size_t i = 0; i < w.size(); ++i) y[i / x.size()] += w[i] * x[i % x.size()];
    return y;
  }

  void step(const std::string& unit, const Reals& x, double* h, double* c) const {
    const Reals a = linear("w" + unit, "a" + unit, x), b = linear("r" + unit, "b" + unit, {h, h + kHidden});
    for (int64_t j = 0; j < kHidden; ++j) {
      const auto sum = [&](int64_t k) { return a[k * kHidden + j] + b[k * kHidden + j]; };
      const auto gate = [&](int64_t k) { return 1 / (1 + std::exp(-sum(k))); };
      if (stack_.cell == "LSTM") {
        c[j] = gate(1) * c[j] + gate(0) * std::tanh(sum(2));
        h[j] = gate(3) * std::tanh(c[j]);
      } else if (stack_.cell == "GRU") {
        h[j] = gate(1) * h[j] + (1 - gate(1)) * std::tanh(a[2 * kHidden + j] + gate(0) * b[2 * kHidden + j]);
      } else {
        h[j] = stack_.cell == "tanh" ? std::tanh(sum(0)) : std::max(sum(0), 0.0);
      }
    }
  }

  const Stack& stack_;
  TensorMap inputs_;
  int64_t batch_, rows_ = 0;
  std::vector<int64_t> lengths_;
  Reals masks_;
};

void expect_close(const TensorMap& actual, const TensorMap& expected, double tolerance = 1e-5) {
  for (const auto& [name, tensor] : actual) {
    EXPECT_TRUE(is_close(tensor, expected.at(name).cast(tensor.dtype()), tolerance)) << name;
  }
}

GradientOptions of_all(const Names& outputs, Names wrt) { return {{outputs.begin(), outputs.end()}, std::move(wrt)}; }

double dot(const Tensor& a, const Tensor& b) {
  const Reals left = a.to_vector<double>(), right = b.to_vector<double>();
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

// The textbook's outputs times their seeds, after a step in the direction of `blob`.
double loss_after(const Stack& stack, TensorMap inputs, const std::string& blob, const Tensor& direction, double step) {
  inputs[blob] = inputs[blob].cast(DType::kFloat64);
  for (int64_t i = 0; i < direction.size(); ++i)
    inputs[blob].mutable_data<double>()[i] += step * direction.data<float>()[i];
  const TensorMap outputs = Textbook(stack, inputs, 3).outputs();
  double loss = 0;
  for (const std::string& name : stack.outputs()) loss += dot(outputs.at(name), inputs["d" + name]);
  return loss;
}

TEST(Stacks, GiveTheTextbooksValuesAndItsFiniteDifferences) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): the choices must repeat.
  for (const Stack& stack : all_stacks()) {
    SCOPED_TRACE(stack.description());
    TensorMap inputs = stack.inputs(3);
    const TensorMap expected = Textbook(stack, inputs, 3).outputs();
    // Choosing among the blobs also varies what the backward kernel may leave out.
    const Names parameters = stack.parameters();
    GradientOptions options{.wrt = {parameters[random() % parameters.size()]}};
    for (const char* name : {"x", "h0", "c0"}) {
      if (inputs.contains(name) && random() % 2 == 0) options.wrt.emplace_back(name);
    }
    Names fetch = stack.outputs();
    for (const std::string& name : fetch) {
      inputs["d" + name] = random_tensor(expected.at(name).shape(), inputs.size());
      options.losses.emplace_back(name, "d" + name);
    }
    for (const std::string& name : options.wrt) fetch.push_back(name + "_grad");
    TensorMap actual = compiled(differentiate(stack.net(), options).net, inputs, fetch);
    for (const std::string& name : options.wrt) {
      const Tensor direction = random_tensor(inputs[name].shape(), 0);
      const double rise =
          loss_after(stack, inputs, name, direction, 1e-6) - loss_after(stack, inputs, name, direction, -1e-6);
      EXPECT_NEAR(dot(actual.extract(name + "_grad").mapped(), direction), rise / 2e-6, 2e-5) << name;
    }
    expect_close(actual, expected);
  }
}

TEST(Stacks, DropNothingInATest) {
  const Stack dropping{.cell = "GRU", .layers = 3, .drops_out = true}, plain{.cell = "GRU", .layers = 3};
  expect_close(compiled(dropping.net(true), plain.inputs(3), plain.outputs()),
               Textbook(plain, plain.inputs(3), 3).outputs());
}

TEST(Stacks, HaveHigherDerivatives) {
  for (const auto& [stack, order] : std::vector<std::pair<Stack, int>>{
           {{.cell = "tanh", .feeding = Feeding::kWithLengths, .has_state = true}, 3},
           {{.cell = "relu", .layers = 2, .drops_out = true}, 2},
           {{.cell = "LSTM", .has_state = true}, 2},
           {{.cell = "GRU", .directions = 2, .feeding = Feeding::kPacked, .has_state = true}, 2}}) {
    EXPECT_TRUE(gradients_hold(stack.net(), stack.inputs(2), of_all(stack.outputs(), {order == 3 ? "r0" : "x"}), order))
        << stack.description();
  }
}

TEST(Stacks, HaveSecondDerivativesInsideBranchesAndLoops) {
  const Stack stack{.cell = "GRU", .feeding = Feeding::kPacked, .has_state = true};
  Net net;
  net.add_while(
      "go", [](Net& head) { head.add("LT", {"trip", "two"}, {"go"}); },
      [&](Net& body) {
        body.add_if("go", [&](Net& branch) { branch = stack.net(); });
        body.add("Copy", {"h"}, {"h0"});
        body.add("Add", {"trip", "one"}, {"trip"});
      });
  TensorMap inputs = stack.inputs(3);
  inputs.insert({{"trip", ints({0})}, {"one", ints({1})}, {"two", ints({2})}});
  EXPECT_TRUE(gradients_hold(net, inputs, of_all({"h0"}, {"h0", "r0"}), 2));
}

// The fetches of the net, with each RecurrentGradient written as loops.
TensorMap compiled_as_loops(const Net& net, const TensorMap& inputs, const Names& fetch) {
  const Lifted lifted(net, {}, fetch);
  Graph graph;
  Cloner(graph, Cloner::Serving::kOriginal, [](const Node& node, ValueList operands) {
    return node.is(kRecurrentGradient) ? recurrent::write_gradient_as_loops(node, operands) : std::vector<Value>();
  }).fill(graph.top(), lifted.graph.top());
  const Net expanded = to_net(graph);
  EXPECT_EQ(std::ranges::count(expanded.operators, "RecurrentGradient", &Operator::type), 0);
  const TensorMap results = compiled(expanded, inputs, expanded.outputs);
  TensorMap named;
  for (size_t i = 0; i < fetch.size(); ++i) named[fetch[i]] = results.at(expanded.outputs[i]);
  return named;
}

TEST(Stacks, LeaveAnAbsentGradientAbsent) {
  const Stack stack{.cell = "LSTM"};
  Net net = stack.net();
  net.operators[0].inputs[0] = "root";
  net.operators.insert(net.operators.begin(), {.type = "Sqrt", .inputs = {"x"}, .outputs = {"root"}});
  net.add_if("taken", [](Net& branch) { branch.add("Copy", {"y"}, {"loss"}); });
  TensorMap inputs = stack.inputs(1);
  inputs["x"] = Tensor::zeros(DType::kFloat32, inputs["x"].shape());
  inputs.insert({{"taken", Tensor::scalar(false)}, {"loss", floats({}, {1})}});
  const Net training = differentiate(net, of_all({"loss"}, {"x"})).net;
  EXPECT_EQ(compiled(training, inputs, {"x_grad"})["x_grad"], inputs["x"]);
  EXPECT_EQ(compiled_as_loops(training, inputs, {"x_grad"})["x_grad"], inputs["x"]);
}

// One of ONNX's operators in both directions, with NaN for padding.
struct OnnxLayer {
  OnnxLayer(const std::string& type, Arguments arguments, const std::vector<int64_t>& lengths, int64_t width,
            int64_t hidden, bool peepholes = false) {
    const int64_t batch = std::ssize(lengths), steps = std::ranges::max(lengths) + 1;
    const int64_t gates = hidden * (type == "LSTM" ? 4 : type == "GRU" ? 3 : 1);
    const auto add = [&](const char* name, const Shape& shape, double size) {
      wrt.emplace_back(name);
      inputs[name] = random_tensor(shape, inputs.size(), -size, size);
    };
    add("x", {steps, batch, width}, 1);
    add("w", {2, gates, width}, 1 / std::sqrt(width));
    add("r", {2, gates, hidden}, 1 / std::sqrt(hidden));
    add("b", {2, 2 * gates}, 1);
    add("h0", {2, batch, hidden}, 1);
    if (type == "LSTM") add("c0", {2, batch, hidden}, 1);
    if (peepholes) add("p", {2, 3 * hidden}, 1);
    inputs["lengths"] = ints(lengths).cast(DType::kInt32);
    Names reads = wrt;
    reads.insert(reads.begin() + 4, "lengths");
    if (type == "LSTM") outputs.emplace_back("c");
    arguments.emplace_back("direction", "bidirectional");
    Operator& op = net.add(type, reads, outputs, std::move(arguments));
    op.domain = "onnx";
    op.version = 14;
  }

  // Gives the training net, after which `outputs` holds the gradients too.
  Net train_on_bad_padding() {
    const Shape shape = inputs["x"].shape();
    for (int64_t i = 0; i < shape.size(); ++i) {
      const int64_t row = i / shape[2];
      if (row / shape[1] >= inputs["lengths"].data<int32_t>()[row % shape[1]])
        inputs["x"].mutable_data<float>()[i] = NAN;
    }
    GradientOptions options{.wrt = wrt};
    for (const auto& [name, value] : compiled(net, inputs, outputs)) {
      inputs["d" + name] = random_tensor(value.shape(), inputs.size());
      options.losses.emplace_back(name, "d" + name);
    }
    auto [training, gradients] = differentiate(net, options);
    for (const Gradient& gradient : gradients) outputs.push_back(gradient.name);
    return std::move(training);
  }

  Net net;
  TensorMap inputs;
  Names wrt, outputs{"y", "h"};
};

std::vector<OnnxLayer> onnx_layers(const std::vector<int64_t>& lengths, int64_t width, int64_t hidden) {
  return {{"RNN", {{"activations", Names{"Relu", "Tanh"}}}, lengths, width, hidden},
          {"GRU", {}, lengths, width, hidden},
          {"GRU", {{"linear_before_reset", 1}}, lengths, width, hidden},
          {"LSTM", {}, lengths, width, hidden}};
}

// Between them they have every activation in a place where it takes both of its sides.
std::vector<OnnxLayer> variant_layers(const std::vector<int64_t>& lengths, int64_t width, int64_t hidden) {
  const Argument alphas{"activation_alpha", std::vector{0.3F, 0.1F}}, betas{"activation_beta", std::vector{0.4F}};
  const auto with = [](const Names& names) { return Argument("activations", names); };
  return {
      {"RNN", {with({"LeakyRelu", "Affine"}), alphas}, lengths, width, hidden},
      {"RNN", {with({"Relu", "Tanh"}), {"clip", 0.7}}, lengths, width, hidden},
      {"GRU", {with({"HardSigmoid", "Softsign", "Sigmoid", "ThresholdedRelu"}), alphas, betas}, lengths, width, hidden},
      {"GRU",
       {with({"Softplus", "Elu", "Sigmoid", "Relu"}), {"linear_before_reset", 1}, {"clip", 0.5}},
       lengths,
       width,
       hidden},
      {"LSTM",
       {with({"HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Tanh", "Elu"}), alphas, betas},
       lengths,
       width,
       hidden},
      {"LSTM", {{"input_forget", 1}, {"clip", 0.9}}, lengths, width, hidden}};
}

TEST(Kernels, AgreeWithTheReferenceAtAwkwardSizes) {
  std::vector<OnnxLayer> layers = onnx_layers({5, 0, 9, 9, 1, 7, 3, 9, 8, 2, 9, 9, 6, 9, 4, 9, 9}, 17, 67);
  for (const auto& more : {onnx_layers({1}, 1, 1), onnx_layers({1, 0, 1}, 4, 21), onnx_layers({0, 0}, 2, 3),
                           onnx_layers({3, 3, 3}, 33, 16), variant_layers({3, 0, 2}, 4, 5)}) {
    layers.insert(layers.end(), more.begin(), more.end());
  }
  for (OnnxLayer& layer : layers) {
    SCOPED_TRACE(layer.net.operators[0].type + " on " + to_string(layer.inputs["x"].shape()));
    const Net training = layer.train_on_bad_padding();
    const TensorMap expected = interpreted(training, layer.inputs, layer.outputs);
    for (const auto& [name, tensor] : expected) {
      EXPECT_TRUE(std::ranges::all_of(tensor.values<float>(), [](float v) { return std::isfinite(v); })) << name;
    }
    const Program program = compile(training, {.fetch = layer.outputs});
    on_every_target([&] {
      std::array<Workspace, 2> runs;
      for (Workspace& workspace : runs) {
        workspace.set(layer.inputs);
        program.run(workspace);
      }
      for (const auto& [name, tensor] : expected) {
        EXPECT_TRUE(is_close(runs[0].tensor(name), tensor, 2e-5)) << name;
        EXPECT_EQ(runs[0].tensor(name), runs[1].tensor(name)) << name;
      }
    });
  }
}

TEST(OnnxLayers, AgreeWithDifferencesAndWithTheirLoops) {
  std::vector<OnnxLayer> layers = onnx_layers({2, 0, 3}, 2, 3);
  layers.push_back({"LSTM", {}, {2, 0, 3}, 2, 3, true});
  layers.push_back({"LSTM", {{"input_forget", 1}, {"clip", 0.9}}, {2, 0, 3}, 2, 3, true});
  std::ranges::move(variant_layers({2, 0, 3}, 2, 3), std::back_inserter(layers));
  for (OnnxLayer& layer : layers) {
    SCOPED_TRACE(layer.net.operators[0].type);
    EXPECT_TRUE(gradients_hold(layer.net, layer.inputs, of_all(layer.outputs, layer.wrt), 1));
    const Net fused = layer.train_on_bad_padding();
    expect_close(compiled_as_loops(fused, layer.inputs, layer.outputs),
                 interpreted(fused, layer.inputs, layer.outputs));
  }
}

TEST(OnnxLayers, VariantsGiveTheValuesOfArithmetic) {
  const Argument alphas{"activation_alpha", std::vector{0.25F, 3.0F}}, betas{"activation_beta", std::vector{0.125F}};
  const Argument names{"activations", Names{"hardsigmoid", "Relu", "Affine"}};
  // Every gate's sum is 2, and the memory starts at 4. Affine takes the second alpha, and its own beta of 0.
  const std::pair<Arguments, float> cases[] = {
      {{names, alphas, betas}, 0.625F * 3 * (0.625F * 4 + 0.625F * 2)},
      {{names, alphas, betas, {"clip", 1.0}}, 0.375F * 3 * (0.375F * 4 + 0.375F * 1)},
      {{names, alphas, betas, {"input_forget", 1}}, 0.625F * 3 * (0.375F * 4 + 0.625F * 2)},
      {{names}, 0.9F * (0.9F * 4 + 0.9F * 2)},
  };
  const TensorMap inputs{{"x", floats({1, 1, 1}, {2})},
                         {"w", floats({1, 4, 1}, {1, 1, 1, 1})},
                         {"r", floats({1, 4, 1}, {0, 0, 0, 0})},
                         {"c", floats({1, 1, 1}, {4})}};
  for (auto [arguments, h] : cases) {
    Net net;
    arguments.push_back({"omitted_inputs", {3, 4, 5}});
    net.add("LSTM", {"x", "w", "r", "c"}, {"y"}, arguments).domain = "onnx";
    for (const auto engine : {interpreted, compiled}) {
      EXPECT_TRUE(is_close(engine(net, inputs, {"y"}).at("y"), floats({1, 1, 1, 1}, {h})));
    }
  }
}

TEST(OnnxLayers, OnlyUnusualActivationsMakeAVariant) {
  const auto is_variant = [](kernels::CellKind kind, const Names& names) {
    kernels::Cell cell{kind};
    recurrent::read_variant(cell, Arguments{{"activations", names}, {"activation_alpha", std::vector{0.5F}}});
    return cell.variant.has_value();
  };
  EXPECT_FALSE(is_variant(kernels::CellKind::kLstm, {"Sigmoid", "tanh", "Tanh"}));
  EXPECT_FALSE(is_variant(kernels::CellKind::kTanh, {"Relu"}));
  EXPECT_TRUE(is_variant(kernels::CellKind::kGru, {"Sigmoid", "Relu"}));
}

TEST(OnnxLayers, VariantsHaveSecondDerivativesAndAreExported) {
  const Scratch scratch;
  for (OnnxLayer& layer : variant_layers({2, 1}, 1, 2)) {
    SCOPED_TRACE(to_text(layer.net));
    EXPECT_TRUE(gradients_hold(layer.net, layer.inputs, of_all({"y"}, {"r"}), 2));
    const Net training = parse_net(to_text(layer.train_on_bad_padding()));
    export_onnx(training, scratch.path("model.onnx"), {.examples = layer.inputs, .fetch = layer.outputs});
    expect_close(interpreted(load_net(scratch.path("model.onnx")), layer.inputs, layer.outputs),
                 interpreted(training, layer.inputs, layer.outputs));
  }
}

TEST(OnnxLayers, RefuseWhatTheyCannotHonour) {
  for (const auto& [argument, words] : std::vector<std::pair<Argument, const char*>>{
           {{"clip", -1.0}, "clip must be positive"},
           {{"activations", Names{"Sigmoid", "Tanh", "Tanh", "Sigmoid", "Tanh", "Gelu"}}, "\"Gelu\" is none of"},
           {{"activations", Names{"Sigmoid"}}, "6 activations"},
           {{"hidden_size", 4}, "R must be"},
           {{"layout", 2}, "layout"}}) {
    const OnnxLayer layer("LSTM", {argument}, {1}, 2, 3);
    EXPECT_TRUE(fails_with([&] { compiled(layer.net, layer.inputs, {"y"}); }, {words}));
  }
}

TEST(Packing, SortsPacksAndRestores) {
  const Net net = parse_net(R"(
    op { type: "PackPadded" input: ["x", "lengths"] output: ["data", "batch_sizes", "order"] arg { name: "batch_first" i: 1 } }
    op { type: "PadPacked" input: ["data", "batch_sizes", "order"] output: ["y", "again"] }
    op { type: "PadPacked" input: ["data", "batch_sizes"] output: "z" arg { name: "batch_first" i: 1 }
         arg { name: "total_length" i: 4 } arg { name: "padding_value" f: -1 } })");
  const TensorMap inputs{{"x", floats({3, 3}, {1, 2, 3, 4, 5, 6, 7, 8, 9})}, {"lengths", ints({1, 2, 2})}};
  const TensorMap expected{{"data", floats({5}, {4, 7, 1, 5, 8})},
                           {"batch_sizes", ints({3, 2})},
                           {"order", ints({1, 2, 0})},
                           {"y", floats({2, 3}, {1, 4, 7, 0, 5, 8})},
                           {"again", ints({1, 2, 2})},
                           {"z", floats({3, 4}, {4, 5, -1, -1, 7, 8, -1, -1, 1, -1, -1, -1})}};
  EXPECT_EQ(compiled(net, inputs, {"data", "batch_sizes", "order", "y", "again", "z"}), expected);
  EXPECT_TRUE(gradients_hold(net, inputs, of_all({"data", "y", "z"}, {"x"})));
}

TEST(Stacks, NameBadInput) {
  struct Fault {
    Feeding feeding;
    const char* blob;
    Tensor value;
    const char* words;
  };
  const std::vector<Fault> faults{
      {Feeding::kWithLengths, "lengths", ints({1, 5, 2}), "length 5, but the data has only 4 steps"},
      {Feeding::kWithLengths, "lengths", ints({1, -1, 2}), "length -1"},
      {Feeding::kWithLengths, "lengths", ints({1, 2}), "the lengths must be int64[3]"},
      {Feeding::kWithLengths, "lengths", floats({3}, {1, 2, 3}), "must be integers"},
      {Feeding::kPadded, "w0", random_tensor({8, 2}, 0), "the input weight must be float32[8, 3]"},
      {Feeding::kPadded, "a0", random_tensor({7}, 0), "a bias must be"},
      {Feeding::kPadded, "c0", random_tensor({1, 2, 2}, 0), "the initial state must be float32[1, 3, 2]"},
      {Feeding::kPackedSorted, "lengths", ints({1, 2, 3}), "a third output"},
      {Feeding::kPacked, "lengths", ints({1, 0, 3}), "at least 1"},
      {Feeding::kPacked, "lengths", ints({1, 3}), "the lengths must be int64[3]"},
      {Feeding::kPacked, "batch_sizes", ints({3, 1, 2}), "never rise"},
      {Feeding::kPacked, "batch_sizes", ints({3, 2, 2}), "adds up to 7"},
      {Feeding::kPacked, "order", ints({0, 2, 2}), "each sequence once"}};
  for (const Fault& fault : faults) {
    const Stack stack{.cell = "LSTM", .feeding = fault.feeding, .has_state = true};
    Net net = stack.net();
    TensorMap inputs = stack.inputs(3);
    if (!inputs.contains(fault.blob)) {
      inputs.merge(interpreted(net, inputs, {"batch_sizes", "order"}));
      inputs["data"] = random_tensor({6, Stack::kWidth}, 0);
      net.operators.erase(net.operators.begin());
    }
    inputs[fault.blob] = fault.value;
    for (const auto run : {interpreted, compiled}) {
      EXPECT_TRUE(fails_with([&] { run(net, inputs, stack.outputs()); }, {fault.words}));
    }
  }
}

}  // namespace
}  // namespace backflow::test
