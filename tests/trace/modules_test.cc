// Layers, operators of one's own, and a host's memory and threads.
#include <backflow/custom.h>
#include <backflow/eigen.h>
#include <backflow/io.h>
#include <backflow/nn.h>
#include <backflow/train.h>

#include <cmath>
#include <thread>

#include "runtime/parallel.h"
#include "tests/trace/arrays.h"

namespace backflow::test {
namespace {

using enum DType;

Array called(const Unary& f, const Array& x) { return jit(f)(x); }

namespace model {
struct Net : nn::Module<Net> {
  nn::Sequential features =
      add("features", nn::Sequential{nn::Conv2d(1, 4, 3, {.padding = 1}), nn::BatchNorm(4), nn::ReLU(),
                                     nn::MaxPool2d(2), nn::Flatten(), nn::Dropout(0.25)});
  nn::Linear out = add("out", nn::Linear(16, 2));

  Array forward(const Array& x) const { return -out(features(x)); }
};
}  // namespace model

const Input kImages{"x", kFloat32, {-1, 1, 4, 4}};

TEST(Modules, NameTheirScopesAndParameters) {
  const model::Net module;
  const Net net = trace(module, kImages);
  std::vector<std::string> scopes;
  scopes.reserve(net.operators.size());
  for (const Operator& op : net.operators) scopes.push_back(op.scope);
  const std::string features = "Net/Sequential[features]/";
  EXPECT_EQ(scopes, (std::vector<std::string>{features + "Conv2d[0]", features + "BatchNorm[1]", features + "ReLU[2]",
                                              features + "MaxPool2d[3]", features + "Flatten[4]",
                                              features + "Dropout[5]", "Net/Linear[out]", "Net"}));
  std::string names;
  for (const Parameter& parameter : module.parameters())
    names += parameter.name() + (parameter.is_trained() ? " " : "! ");
  EXPECT_EQ(names,
            "features.0.weight features.0.bias features.1.weight features.1.bias features.1.running_mean! "
            "features.1.running_var! out.weight out.bias ");
  EXPECT_EQ(net.initializers, module.tensors());

  TensorMap wrong = model::Net().tensors();
  wrong["out.bias"] = floats({1}, {0});
  const nn::Linear a(3, 3);
  const nn::Linear b(3, 3);
  expect_faults(
      {{[&] { trace(module, Input{"x", kFloat32, {-1, 1, 6, 6}}); }, "Linear in \"Net/Linear[out]\": each row"},
       {[&] { module.load(wrong); }, "\"out.bias\" is float32[2]"},
       {[&] { module.load(TensorMap()); }, "no value for the parameter"},
       {[&] { called([&](auto& x) { return module.set_training(false), x; }, 1); }, "cannot change the mode"},
       {[&] { trace(Unary([&](auto& x) { return a(b(x)); }), Input{"x", kFloat32, {3}}); }, "as is another"},
       {[] { nn::Linear(0, 2); }, "must be positive"},
       {[] { nn::Dropout(1); }, "below 1"}});
  EXPECT_EQ(net.initializers, module.tensors());
  EXPECT_EQ(trace(Unary(relu), kImages).operators[0].scope, "");  // No scope outlives an error.
  EXPECT_TRUE(is_close(called([&](auto& x) { return a(b(x)); }, ones({3})).tensor(), a(b(ones({3}))).tensor()));
}

TEST(Modules, StartAsPyTorchsDoAndRepeatForASeed) {
  seed_random(3);
  const nn::Conv2d conv(50, 40, 2, {.groups = 2});
  const nn::Embedding table(100, 50);
  EXPECT_TRUE(holds(stack({amin(conv.weight), amax(conv.weight)}), {-0.1, 0.1}, 1e-3));
  EXPECT_TRUE(holds(stack({mean(table.weight), mean(pow(table.weight, 2))}), {0, 1}, 0.05));
  seed_random(3);
  EXPECT_EQ(nn::Conv2d(50, 40, 2, {.groups = 2}).tensors(), conv.tensors());
  EXPECT_NE(nn::Conv2d(50, 40, 2, {.groups = 2}).tensors(), conv.tensors());
}

TEST(Layers, ComputeWhatTheirFormulasSay) {
  const Array x = reshape(as_tensor({1., 2., 3., 5., 8., 13.}), {2, 3});
  const nn::Linear linear(3, 2);
  const nn::Linear unbiased(3, 2, false);
  const nn::Embedding table(4, 2);
  const nn::Conv2d conv(1, 1, 2, {.stride = 2, .padding = 1, .has_bias = false});
  conv.weight.set(ones({1, 1, 2, 2}));
  const auto standard = [&](int axis) {
    const Array centred = x - mean(x, {axis}, true);
    return centred / sqrt(mean(centred * centred, {axis}, true) + 1e-5);
  };
  const std::vector<std::pair<Unary, Array>> cases{
      {linear, matmul(x, transpose(linear.weight)) + *linear.bias},
      {unbiased, matmul(x, transpose(unbiased.weight))},
      {nn::LayerNorm(3), standard(1)},
      {nn::BatchNorm(3), standard(0)},
      {[&](auto& v) { return table(cast(v[0], kInt32)); }, slice(table.weight, 1, 4)},
      {[&](auto& v) { return conv(reshape(v, {1, 1, 2, 3})); }, floats({1, 1, 2, 2}, {1, 5, 5, 21})},
      {[](auto& v) { return nn::MaxPool2d(2, 1)(reshape(v, {1, 1, 2, 3})); }, floats({1, 1, 1, 2}, {8, 13})},
      {nn::Sequential{[](const Array& v) { return v[0] - 2; }, nn::ReLU()}, floats({3}, {0, 0, 1})},
  };
  for (const auto& [layer, expected] : cases) {
    EXPECT_TRUE(is_close(layer(x).tensor(), expected.tensor()));
    EXPECT_TRUE(is_close(called(layer, x).tensor(), expected.tensor()));
    jit(layer).verify(x);
  }
}

TEST(Layers, KeepTheirStateAndModeUnderTheCache) {
  const nn::BatchNorm norm(1);
  const auto twice = jit(Unary([&](const Array& x) {
    // State changes inside a loop, and inside a gradient.
    const Unary slope = derivative([&](auto& y) { return sum(norm(y)); });
    return scan([&](const Array& y, const Array&) { return std::pair(y + 0 * slope(y), 0); }, x, arange(2)).first;
  }));
  const Array x = floats({2, 1}, {8, 12});
  twice(x);
  twice(x);
  const double kept = std::pow(0.9, 4);
  EXPECT_TRUE(holds(norm.running_mean, {10 * (1 - kept)}) && holds(norm.running_var, {kept + 8 * (1 - kept)}));
  norm.set_training(false);
  twice(x);
  EXPECT_TRUE(holds(norm.running_mean, {10 * (1 - kept)}));
  EXPECT_TRUE(holds(called(norm, x)[0], {(8 - 10 * (1 - kept)) / std::sqrt(kept + 8 * (1 - kept) + 1e-5)}));

  const nn::Dropout dropout(0.75);
  const auto drop = jit(value_and_grad(Unary([&](auto& y) { return sum(dropout(y)); })));
  seed_random(1);
  const auto [total, mask] = drop(ones({4000}));
  EXPECT_TRUE(holds(stack({total / 4000, amax(mask)}), {1, 4}, 0.05));
  EXPECT_EQ(sum(mask).tensor(), total.tensor());
  EXPECT_NE(drop(ones({4000})).second.tensor(), mask.tensor());
  seed_random(1);
  EXPECT_EQ(dropout(ones({4000})).tensor(), mask.tensor());
  dropout.set_training(false);
  EXPECT_TRUE(holds(drop(ones({4000})).first, {4000}));
  dropout.set_training(true);
  EXPECT_TRUE(drop.has_trace_for(ones({4000})));
  EXPECT_EQ(drop.misses(), 2);
}

TEST(Layers, RecurrentOnesGiveEachPackedSequenceWhatItGivesAlone) {
  const nn::RecurrentOptions deep{.layers = 2, .bidirectional = true, .batch_first = true, .dropout = 0.5};
  const std::vector<nn::Recurrent> layers{nn::LSTM(2, 3, deep), nn::GRU(2, 3, deep),
                                          nn::Elman(2, 3, {.batch_first = true, .has_bias = false, .relu = true})};
  const Array x = random_tensor({3, 4, 2}, 1);
  const std::vector<int64_t> lengths{2, 4, 1};
  for (const nn::Recurrent& layer : layers) {
    const Unary padded = [&](auto& v) {
      return nn::pad_packed(layer(nn::pack_padded(v, as_tensor(lengths), true)).first, true);
    };
    jit(padded).verify(x);
    layer.set_training(false);
    const Array y =
        compiled(trace(padded, Input{"x", kFloat32, {-1, -1, 2}}), {{"x", x.tensor()}}, {"output"})["output"];
    const Arrays last = layer(nn::pack_padded(x, as_tensor(lengths), true)).second;
    for (int i = 0; i < 3; ++i) {
      const auto [alone, state] = layer(slice(slice(x, i, i + 1), 0, lengths[i], 1));
      EXPECT_TRUE(is_close(slice(y[i], 0, lengths[i]).tensor(), alone[0].tensor()));
      EXPECT_TRUE(is_close(slice(last.back(), i, i + 1, 1).tensor(), state.back().tensor()));
    }
  }
  EXPECT_EQ(layers[0].tensors().at("weight_ih_l1_reverse").shape(), (Shape{12, 6}));

  const TensorMap w = layers[2].tensors();
  const Array h = random_tensor({1, 3, 3}, 2);
  const Array step =
      relu(matmul(take(x, 0, 1), transpose(w.at("weight_ih_l0"))) + matmul(h[0], transpose(w.at("weight_hh_l0"))));
  EXPECT_TRUE(is_close(take(layers[2](x, {h}).first, 0, 1).tensor(), step.tensor()));
}

TEST(Modules, LearnInTheTrainerAndInALoopOfOnesOwn) {
  seed_random(5);
  const Array label = arange(64) % 2;
  const Array x = random_normal({64, 1, 4, 4}) + reshape(label, {64, 1, 1, 1}) * 2;
  for (const bool by_trainer : {true, false}) {
    const model::Net module;
    module.out.bias->set_trained(false);
    const TensorMap before = module.tensors();
    const Binary loss = [&](auto& images, auto& classes) { return cross_entropy(module(images), classes); };
    if (by_trainer) {
      Workspace weights;
      const Net net = trace(loss, kImages, Input{"label", kInt64, {-1}});
      train(net, weights, {{"x", x.tensor()}, {"label", label.tensor()}},
            {.losses = {"output"}, .optimizer = AdamW{.rate = 0.02}, .batch = 24, .epochs = 20});
      module.load(weights);
    } else {
      const auto gradients = jit(grad(loss, module.parameters()));
      nn::Updater update(module.parameters(), Adam{.rate = 0.02});
      for (int step = 0; step < 60; ++step) update(gradients(x, label));
    }
    module.set_training(false);
    EXPECT_LT(loss(x, label).item<double>(), 0.05) << by_trainer;
    EXPECT_EQ(module.tensors().at("out.bias"), before.at("out.bias"));
    EXPECT_NE(module.tensors().at("features.1.running_mean"), before.at("features.1.running_mean"));
  }
}

std::vector<Tensor> each(const Tensor& x, double (*f)(double)) {
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = f(value);
  return {Tensor::from(x.shape(), values)};
}

Array custom(const char* type, const Array& x) { return call({.type = type, .domain = "custom"}, {x})[0]; }

TEST(CustomOperators, WorkInFilesTracesAndTheCheckerToAnyOrder) {
  define_operator({.type = "Sinh",
                   .forward = [](auto& in) { return each(in[0], std::sinh); },
                   .gradient = [](auto& in, auto&, auto& g) { return Arrays{g[0] * custom("Cosh", in[0])}; }});
  define_operator(
      {.type = "Cosh",
       .forward = [](auto& in) { return each(in[0], std::cosh); },
       .gradient = [](auto& in, auto&, auto& g) { return Arrays{2 * g[0] * custom("Sinh", in[0]) * 0.5}; }});
  const Net net = parse_net(R"(op { type: "Sinh" domain: "custom" input: "x" output: "y" }
                               op { type: "Mul" input: ["x", "y"] output: "z" })");
  EXPECT_TRUE(gradients_hold(net, {{"x", random_tensor({2, 3}, 1)}}, {.losses = {"z"}, .wrt = {"x"}}));
  const Net saved = parse_net(to_text(differentiate(net, {.losses = {"z"}, .wrt = {"x"}}).net));
  EXPECT_TRUE(holds(compiled(saved, {{"x", floats({}, {1})}}, {"x_grad"})["x_grad"], {std::exp(1)}));
  const Unary in_a_branch = [](auto& x) { return cond(x > 0, [&] { return custom("Sinh", x); }, [&] { return x; }); };
  EXPECT_TRUE(holds(in_a_branch(1.0), {std::sinh(1)}));
  EXPECT_TRUE(holds(derivative(derivative(derivative(in_a_branch)))(1.0), {std::cosh(1)}, 1e-12));

  // (x, n) -> (the mean of x, x where it is positive and else x / n)
  const Operator two = define_operator(
      {.type = "Two",
       .inputs = 2,
       .outputs = 2,
       .types = [](auto& in) { return std::vector<TensorType>{{in[0].dtype, Shape()}, in[0]}; },
       .forward =
           [](auto& in) { return std::vector{mean(in[0]).tensor(), where(in[0] > 0, in[0], in[0] / in[1]).tensor()}; },
       .gradient = [](auto& in, auto&,
                      auto& g) { return Arrays{g[0] / in[0].size(0) + g[1] * where(in[0] > 0, 1.0, 0.25), Array()}; }});
  for (const int output : {0, 1}) {
    const Net traced =
        trace(Unary([&](auto& x) { return pow(call(two, {x, 4}, 2)[output], 2); }), Input{"x", kFloat32, {-1}});
    EXPECT_TRUE(gradients_hold(traced, {{"x", floats({3}, {1, -2, 3})}}, {.losses = {"output"}, .wrt = {"x"}}, 2));
  }
}

TEST(CustomOperators, FaultsAreNamed) {
  const auto same = [](auto& in) { return in; };
  define_operator({.type = "Wrong", .forward = same, .gradient = [](auto&, auto&, auto& g) { return Arrays{-g[0]}; }});
  define_operator(
      {.type = "Summed", .forward = same, .gradient = [](auto&, auto&, auto& g) { return Arrays{sum(g[0])}; }});
  define_operator({.type = "Ruleless", .forward = same});
  define_operator({.type = "Long", .forward = [](auto&) { return std::vector{floats({2}, {1, 2})}; }});
  define_operator({.type = "Throws", .forward = [](auto& in) { return std::vector{in.at(1)}; }});
  Workspace workspace;
  workspace.set("x", floats({}, {1}));
  const Net wrong = trace(Unary([](auto& x) { return custom("Wrong", x); }), Input{"x"});
  EXPECT_NE(check_gradients(wrong, workspace, {.losses = {"output"}, .wrt = {"x"}}).fault.find("that of Wrong"),
            std::string::npos);
  const auto slope_of = [](const char* type) {
    return [type] { derivative([&](auto& x) { return sum(custom(type, x)); })(ones({2})); };
  };
  expect_faults({{slope_of("Ruleless"), "no gradient rule"},
                 {slope_of("Summed"), "what the gradient rule gives must be float32[2]"},
                 {[] { custom("Long", ones({3})); }, "Long: `forward` gave float32[2] for output 0"},
                 {[] { custom("Throws", 1); }, "Throws: "},
                 {[] { call({.type = "Wrong"}, {1}); }, "needs `domain: \"custom\"`"},
                 {[&] { define_operator({.type = "Wrong", .forward = same}); }, "there already is"}});
}

TEST(CustomOperators, MayHaveARuleWithABranchAndALoop) {
  // The rule doubles the gradient until it reaches x, and turns it round where x is negative.
  const auto rule = [](const Arrays& in, const Arrays& /*out*/, const Arrays& g) {
    const Array grown = while_loop([&](const Array& now) { return now < abs(in[0]); },
                                   [](const Array& now) { return now + now; }, g[0]);
    return Arrays{cond(in[0] < 0, [&] { return -grown; }, [&] { return Array(grown); })};
  };
  define_operator({.type = "Doubling", .forward = [](auto& in) { return in; }, .gradient = rule});
  const Unary slope = derivative([](auto& x) { return custom("Doubling", x); });
  EXPECT_TRUE(holds(slope(5.0), {8}));
  EXPECT_TRUE(holds(slope(-3.0), {-4}));
  const Unary in_a_branch = [](auto& x) {
    return cond(x > 0, [&] { return custom("Doubling", x * x); }, [&] { return x; });
  };
  EXPECT_TRUE(holds(derivative(in_a_branch)(3.0), {16 * 6}));
  EXPECT_TRUE(holds(derivative(derivative(in_a_branch))(3.0), {16 * 2}));
}

TEST(CustomOperators, AreDefinedOnManyThreadsAtOnce) {
  std::array<std::jthread, 4> threads;
  for (size_t k = 0; k < threads.size(); ++k) {
    threads[k] = std::jthread([k] {
      for (size_t i = 0; i < 50; ++i) {
        const size_t id = i * 4 + k;
        const Operator op = define_operator({.type = "Plus" + std::to_string(id),
                                             .forward = [id](auto& in) { return std::vector{(in[0] + id).tensor()}; }});
        EXPECT_EQ(call(op, {1})[0].item<size_t>(), id + 1);
      }
    });
  }
}

TEST(Hosts, CapTheThreadsOfAProgram) {
  const Operator probe = define_operator(
      {.type = "Threads", .forward = [](auto&) { return std::vector{Tensor::scalar<int64_t>(thread_count())}; }});
  const Unary count = [&](auto& x) { return call(probe, {x})[0]; };
  EXPECT_EQ(jit(count, {.threads = 1})(0).item<int>(), 1);
  EXPECT_EQ(jit(count)(0).item<int>(), thread_count());
}

TEST(Hosts, MayRefillWhatATraceOrAProgramHasSeen) {
  std::vector<double> memory{1, 2};
  const Tensor lent = Tensor::wrap({2}, memory.data());
  const auto captures = jit(Unary([&](const Array& x) { return x * lent + exp(Array(lent) * 0) * lent; }));
  EXPECT_TRUE(holds(captures(doubles({1, 1})), {2, 4}));
  Net net;
  net.add("Constant", {}, {"c"}, {{"value", lent}}).domain = "backflow";
  net.add("Sqr", {"c"}, {"y"});
  const Program program = compile(net, {.fetch = {"y"}});
  memory[0] = 10;
  EXPECT_TRUE(holds(captures(doubles({1, 1})), {2, 4}));
  Workspace workspace;
  program.run(workspace);
  EXPECT_TRUE(holds(workspace.tensor("y"), {1, 4}));

  const Unary refills = [&](const Array& x) {
    const Array first = x * lent;
    memory[0] = 100;
    return first + x * lent;
  };
  EXPECT_TRUE(holds(jit(refills)(doubles({1, 1})), {110, 4}));
}

TEST(Hosts, MayRefillWhatAPullbackHasSeen) {
  std::vector<double> memory{2, 3};
  const Tensor lent = Tensor::wrap({2}, memory.data());
  const Parameter w("w", lent);
  const auto pullback = vjp(Unary([&](const Array& x) { return x * x * x * w; }), Array(lent)).second;
  memory[0] = 10;
  EXPECT_TRUE(holds(std::get<0>(pullback(doubles({1, 1}))), {24, 81}));
}

TEST(Hosts, LendTheirMemoryAndGetViews) {
  auto memory = std::make_shared<std::vector<float>>(std::vector<float>{1, 2, 3, 4, 5, 6});
  const std::weak_ptr<std::vector<float>> watch = memory;
  const float* address = memory->data();
  {
    const Tensor lent = Tensor::wrap({2, 3}, address, std::move(memory));
    Workspace parent;
    parent.set("w", lent);
    Workspace child(&parent);
    EXPECT_EQ(as_matrix<float>(child.tensor("w")).data(), address);
    EXPECT_EQ(as_matrix<float>(lent)(1, 0), 4);

    compile(parse_net(R"(op { type: "Add" input: ["w", "w"] output: "w" })"), {}).run(child);
    EXPECT_TRUE(holds(child.tensor("w"), {2, 4, 6, 8, 10, 12}));
    Tensor own = Tensor::wrap({6}, address);
    as_mutable_matrix<float>(own)(5, 0) = 0;
    EXPECT_TRUE(holds(own, {1, 2, 3, 4, 5, 0}));
    EXPECT_EQ(as_mutable_matrix<float>(own).data(), std::as_const(own).bytes());
    EXPECT_TRUE(holds(parent.tensor("w"), {1, 2, 3, 4, 5, 6}));
    const Tensor cube = lent.reshaped({1, 2, 3});
    expect_faults(
        {{[&] { as_matrix<double>(lent); }, "float64"}, {[&] { as_matrix<float>(cube); }, "one or two dimensions"}});
    EXPECT_FALSE(watch.expired());
  }
  EXPECT_TRUE(watch.expired());
}

}  // namespace
}  // namespace backflow::test
