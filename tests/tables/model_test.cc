// Criteria, the choice of parameters, modes, and prediction, through the library.
#include <backflow/io.h>
#include <backflow/model.h>
#include <backflow/train.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "train/model.h"

namespace backflow {
namespace {

using Names = std::vector<std::string>;
using test::fails_with;
using test::floats;
using test::ints;
using test::is_close;

constexpr const char* kCopy = R"(op { type: "Copy" input: "x" output: "y" })";
constexpr const char* kSigmoid = R"(op { type: "Sigmoid" input: "x" output: "y" })";
constexpr const char* kSoftmaxAndDropout = R"(
  op { type: "Softmax" input: "x" output: "p" }
  op { type: "Dropout" domain: "onnx" input: "p" output: "y" })";
// Either branch overwrites its logits, and both run.
constexpr const char* kSoftmax = R"(
  op { type: "Copy" input: "x" output: "p" }
  op { type: "Softmax" input: "p" output: "p" }
  op { type: "Negative" input: "x" output: "q" }
  op { type: "Softmax" input: "q" output: "q" }
  op { type: "If" input: "yes" arg { name: "then_net" n { op { type: "Flatten" input: "p" output: "y" } } }
                               arg { name: "else_net" n { op { type: "Copy" input: "q" output: "y" } } } })";

TensorMap measured(const char* model, Criterion criterion, const Tensor& x, const Tensor& target) {
  const Differentiated training =
      differentiate(with_criterion(parse_net(model), criterion, "t"), {.losses = {"loss"}, .wrt = {"x"}});
  Names fetch = training.net.outputs;
  fetch.emplace_back("x_grad");
  return test::compiled(training.net, {{"x", x}, {"t", target}, {"yes", Tensor::scalar(true)}}, fetch);
}

TEST(Criteria, AreExactEvenWhereProbabilitiesUnderflow) {
  const float third = std::log(3.0F);
  for (const char* model : {kCopy, kSoftmax, kSoftmaxAndDropout}) {
    for (const Tensor& labels : {ints({1, 0}), Tensor::from<int32_t>({2, 1}, {1, 0})}) {
      const TensorMap got = measured(model, Criterion::kCrossEntropy, floats({2, 2}, {0, third, -500, 500}), labels);
      EXPECT_NEAR(got.at("loss").item<double>(), (std::log(4.0 / 3) + 1000) / 2, 1e-4);
      EXPECT_EQ(got.at("accuracy").item<double>(), 0.5);
      EXPECT_TRUE(is_close(got.at("x_grad"), floats({2, 2}, {0.125, -0.125, -0.5, 0.5})));
    }
  }
  for (const char* model : {kCopy, kSigmoid}) {
    const TensorMap got = measured(model, Criterion::kBinaryCrossEntropy, floats({2, 1}, {third, 200}), ints({1, 0}));
    EXPECT_NEAR(got.at("loss").item<double>(), (std::log(4.0 / 3) + 200) / 2, 1e-4);
    EXPECT_EQ(got.at("accuracy").item<double>(), 0.5);
    EXPECT_TRUE(is_close(got.at("x_grad"), floats({2, 1}, {-0.125, 0.5})));
  }
  // Broadcast against each other, these would give 3.
  const Tensor row = floats({2}, {1, 3});
  const Tensor column = floats({2, 1}, {2, 4});
  EXPECT_EQ(measured(kCopy, Criterion::kMeanSquaredError, row, column).at("loss").item<double>(), 1);
  EXPECT_EQ(measured(kCopy, Criterion::kMeanSquaredError, column, row).at("x_grad"), floats({2, 1}, {1, 1}));
}

TEST(Criteria, RefuseWhatDoesNotFit) {
  struct Case {
    const char* model;
    Criterion criterion;
    Tensor target;
    const char* cause;
  };
  using enum Criterion;
  const Tensor labels = ints({0, 1});
  const Case cases[] = {
      {kCopy, kCrossEntropy, ints({0, 3}), "label 3 is out of range for 3 classes"},
      {kCopy, kCrossEntropy, ints({0, -1}), "label -1"},
      {kCopy, kCrossEntropy, ints({0}), "the target \"t\" must be int64[2]"},
      {kCopy, kCrossEntropy, floats({2}, {0, 1}), "integer"},
      {kCopy, kMeanSquaredError, floats({2}, {0, 1}), "must be float32[2, 1]"},
      {kCopy, kMeanSquaredError, floats({3}, {0, 1, 2}), "the target \"t\" must be"},
      {kCopy, kBinaryCrossEntropy, Tensor::full(DType::kInt32, {2, 3}, 2), "between 0 and 1"},
      {kSigmoid, kCrossEntropy, labels, "its criterion is bce"},
      {kSoftmax, kBinaryCrossEntropy, labels, "its criterion is cross-entropy"},
      {R"(op { type: "Softmax" input: "x" output: "y" arg { name: "axis" i: 0 } })", kCrossEntropy, labels,
       "last axis"},
      {R"(op { type: "Copy" input: "x" output: "y" }
          op { type: "If" input: "yes" arg { name: "then_net" n { op { type: "Softmax" input: "y" output: "y" } } } })",
       kCrossEntropy, labels, "some paths only"},
      {R"(op { type: "Copy" input: "x" output: "t" })", kCrossEntropy, labels, "another name"},
      {R"(op { type: "Add" input: ["x", "loss"] output: "y" })", kCrossEntropy, labels, "would overwrite"},
      {R"(op { type: "Sin" input: "x" output: "y" } op { type: "Cos" input: "x" output: "z" })", kCrossEntropy, labels,
       "--output"},
  };
  for (const Case& one : cases) {
    const auto measure = [&] {
      measured(one.model, one.criterion, Tensor::zeros(DType::kFloat32, {2, 3}), one.target);
    };
    EXPECT_TRUE(fails_with(measure, {one.cause}));
  }
}

TEST(Criteria, ReplaceTheModelsOwnLoss) {
  const char* model = R"(op { type: "SoftmaxWithLoss" input: ["x", "unfed"] output: ["y", "loss"] })";
  const TensorMap got = measured(model, Criterion::kCrossEntropy, floats({1, 2}, {0, 0}), ints({0}));
  EXPECT_NEAR(got.at("loss").item<double>(), std::log(2), 1e-6);
}

Operator& add_onnx(Net& net, const char* type, const Names& inputs, const Names& outputs, const char* scope = "") {
  Operator& op = net.add(type, inputs, outputs);
  op.domain = "onnx";
  op.version = 17;
  op.scope = scope;
  return op;
}

// x -> batch normalisation in training mode -> scaling -> dropout -> y
Net small_onnx_net() {
  Net net{.outputs = {"y"}};
  add_onnx(net, "Identity", {"norm.variance"}, {"shared"});
  add_onnx(net, "BatchNormalization", {"x", "norm.scale", "norm.bias", "norm.mean", "shared"}, {"n", "m", "v"},
           "Net/Sequential[body]/BatchNorm1d[0]")
      .arguments = {{"training_mode", 1}, {"momentum", 0.5}, {"epsilon", 0.0}};
  add_onnx(net, "Mul", {"n", "val_3"}, {"head"}, "Net/Linear[head]");
  add_onnx(net, "Dropout", {"head", "ratio", "training"}, {"y"}, "Net/Dropout[drop]");
  for (const char* name : {"norm.scale", "norm.variance", "val_3"}) net.initializers[name] = floats({1}, {1});
  for (const char* name : {"norm.bias", "norm.mean"}) net.initializers[name] = floats({1}, {0});
  net.initializers["ratio"] = Tensor::scalar(0.5F);
  net.initializers["training"] = Tensor::scalar(true);
  return net;
}

TEST(Parameters, AreChosenByNameGlobOrScope) {
  const Net net = parse_net(to_text(small_onnx_net()));
  const std::array<Names, 3> cases[] = {
      {Names{}, {}, {"norm.bias", "norm.scale", "val_3"}},
      {Names{"ratio", "x", "norm.mean"}, {}, {"ratio", "x", "norm.mean"}},
      {Names{"val_3", "*"}, {"*.bias"}, {"val_3", "norm.scale"}},
      {Names{"head"}, {}, {"val_3"}},
      {Names{"norm"}, {}, {"norm.bias", "norm.scale"}},
      {Names{"Linear*"}, {}, {"val_3"}},
      {Names{}, {"body.0"}, {"val_3"}},
      {Names{}, {"Net/Sequential[body]"}, {"val_3"}},
      {Names{}, {"head"}, {"norm.bias", "norm.scale"}},
  };
  for (const auto& [wrt, freeze, chosen] : cases)
    EXPECT_EQ(choose_parameters(net, net.initializers, wrt, freeze), chosen);
  const auto refuses = [&](const Names& wrt, const Names& freeze, std::string_view cause) {
    return fails_with([&] { choose_parameters(net, net.initializers, wrt, freeze); }, {cause});
  };
  EXPECT_TRUE(refuses({"haed"}, {}, "Did you mean \"head\"?"));
  EXPECT_TRUE(refuses({}, {"y"}, "matches \"y\""));
  EXPECT_TRUE(refuses({"*.mean"}, {}, "not trained by default"));
  EXPECT_TRUE(refuses({}, {"*"}, "nothing is left"));
}

TEST(Parameters, StatisticsFollowOnlyInLayersThatAreTrained) {
  const Net net = with_criterion(small_onnx_net(), Criterion::kMeanSquaredError, "t");
  const TensorMap data{{"x", floats({2, 1}, {2, 6})}, {"t", floats({2}, {0, 0})}};
  for (const bool is_frozen : {true, false}) {
    Workspace workspace;
    workspace.set(net.initializers);
    train(net, workspace, data, {.wrt = {is_frozen ? "val_3" : "norm.bias"}, .epochs = 2});
    // Half way to the batch's mean of 4 and variance of 4, twice.
    EXPECT_EQ(workspace.tensor("norm.mean"), floats({1}, {is_frozen ? 0.0F : 3.0F}));
    EXPECT_EQ(workspace.tensor("norm.variance"), floats({1}, {is_frozen ? 1.0F : 3.25F}));
  }
  const Workspace empty;
  EXPECT_EQ(evaluate(net, empty, data, {}).at("loss"), 20);
}

TEST(Parameters, StatisticsAreUsedAsStoredByASingleRowAndBehindStopGradient) {
  const Net net = parse_net(R"(
    op { type: "Mul" input: ["x", "w"] output: "h" }
    op { type: "StopGradient" input: "scale" output: "fixed" }
    op { type: "SpatialBN" input: ["h", "fixed", "bias", "mean", "variance"] output: ["y", "mean", "variance", "m", "v"]
         arg { name: "is_test" i: 0 } }
    op { type: "AveragedLoss" input: "y" output: "loss" })");
  for (const bool per_example : {false, true}) {
    Workspace workspace;
    for (const char* name : {"w", "scale", "bias", "mean", "variance"}) workspace.set(name, floats({1}, {1}));
    TrainOptions options{.wrt = {"w"}, .optimizer = Sgd{0.125}};
    options.per_example = per_example;
    if (per_example) options.wrt.emplace_back("bias");
    train(net, workspace, {{"x", floats({2, 1, 1, 1}, {2, 6})}}, options);
    EXPECT_NEAR(workspace.tensor("w").item<float>(), 0.5, 1e-4);
    EXPECT_EQ(workspace.tensor("variance"), floats({1}, {1}));
  }
  Workspace workspace;
  for (const char* name : {"w", "scale", "bias", "mean", "variance"}) workspace.set(name, floats({1}, {1}));
  train(net, workspace, {{"x", floats({1, 1, 1, 1}, {2})}}, {.wrt = {"bias"}});
  EXPECT_NEAR(workspace.tensor("variance").item<float>(), 0.9, 1e-6);  // A last batch of one row has no variance.
}

// y = x if the batch's sum is positive, and else -x. The loss needs labels.
constexpr const char* kBranching = R"(
  op { type: "SumElements" input: "x" output: "sum" }
  op { type: "ConstantFill" output: "zero" }
  op { type: "GT" input: ["sum", "zero"] output: "positive" }
  op { type: "If" input: "positive" arg { name: "then_net" n { op { type: "Copy" input: "x" output: "y" } } }
                                    arg { name: "else_net" n { op { type: "Negative" input: "x" output: "y" } } } }
  op { type: "L1Distance" input: ["y", "label"] output: "loss" }
  op { type: "Size" input: "x" output: "size" }
  op { type: "ConstantFill" input: "size" output: "none" arg { name: "dtype" i: 10 } }
  op { type: "GT" input: ["size", "none"] output: "any" }
  op { type: "If" input: "any" arg { name: "then_net" n { op { type: "Copy" input: "x" output: "same" } } } }
  external_output: ["y", "loss", "sum"])";

TEST(Prediction, WarnsOfConditionsOnSeveralRowsUnlessEachRunsAlone) {
  const Workspace workspace;
  const Tensor x = floats({3, 1}, {-1, 3, -2});
  std::string warnings;
  const auto predicted = [&](const Names& fetch, bool per_example) {
    warnings.clear();
    const auto note = [&](const std::string& warning) { warnings += warning; };
    return predict(parse_net(kBranching), workspace, {{"x", x}},
                   {.fetch = fetch, .batch = 2, .per_example = per_example, .on_warning = note});
  };
  EXPECT_EQ(predicted({}, false), (TensorMap{{"y", floats({3, 1}, {-1, 3, 2})}}));
  EXPECT_NE(warnings.find("If on \"positive\" decides once"), std::string::npos) << warnings;
  EXPECT_EQ(predicted({}, true), (TensorMap{{"y", floats({3, 1}, {1, 3, 2})}, {"sum", floats({3}, {-1, 3, -2})}}));
  EXPECT_EQ(warnings, "");
  EXPECT_EQ(predicted({"same"}, false).at("same"), x);
  EXPECT_EQ(warnings, "");
  EXPECT_TRUE(fails_with([&] { predicted({"sum"}, false); }, {"\"sum\"", "--per-example"}));
}

TEST(Prediction, GivesProbabilitiesWhateverTheModelEndsIn) {
  const Tensor expected = floats({1, 2}, {0.25, 0.75});
  const float third = std::log(3.0F);
  EXPECT_TRUE(is_close(class_probabilities(parse_net(kCopy), "y", floats({1, 2}, {0, third})), expected));
  EXPECT_TRUE(is_close(class_probabilities(parse_net(kCopy), "y", floats({1}, {third})), expected));
  EXPECT_EQ(class_probabilities(parse_net(kSoftmax), "y", expected), expected);
  EXPECT_EQ(class_probabilities(parse_net(kSigmoid), "y", floats({1, 1}, {0.75})), expected);
}

TEST(Holdout, SplitsEveryRowOnceByTheSeed) {
  const RowSplit split = split_rows(50, 0.2, 1);
  EXPECT_EQ(split.test.size(), 10);
  std::set<int64_t> all(split.train.begin(), split.train.end());
  all.insert(split.test.begin(), split.test.end());
  EXPECT_EQ(all.size(), 50);
  EXPECT_EQ(split.train.size(), 40);
  EXPECT_EQ(split_rows(50, 0.2, 1).test, split.test);
  EXPECT_NE(split_rows(50, 0.2, 2).test, split.test);
}

}  // namespace
}  // namespace backflow
