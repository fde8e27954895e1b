// Cross-entropy over many classes.
#include <backflow/model.h>

#include <cmath>

#include "kernels/loss/cross_entropy.h"
#include "tests/kernels/harness.h"
#include "tests/memory/plans.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

constexpr int64_t kBatch = 2, kLength = 9, kClasses = 4099;

template <class T>
void check_row(int64_t n) {
  Reals<T> x = random_floats<T>(n);
  for (T& score : x) score = 20 * score + 300;
  if (n > 2) x[1] = -INFINITY;
  const int64_t label = n - 1;
  const double top = std::ranges::max(x);
  double total = 0;
  for (const T score : x) total += std::exp(score - top);
  std::vector<double> errors;
  for (const T score : x) errors.push_back(3 * std::exp(score - top) / total);
  errors[label] -= 3;

  const kernels::SoftmaxScale<T> scale = kernels::softmax_scale(n, x.data(), x.data());
  EXPECT_EQ(scale.top, top);
  EXPECT_NEAR(scale.total, total, total * in_precision_of<T>(2e-6));
  Reals<T> spoilt = x.copy();
  spoilt[n / 2] = NAN;
  EXPECT_TRUE(std::isnan(kernels::softmax_scale(n, spoilt.data(), x.data()).total));
  kernels::softmax_error<T>(n, x.data(), scale, label, 3, x.data());
  EXPECT_TRUE(close_to(x, errors, in_precision_of<T>(2e-6)));
}

TEST(CrossEntropy, KernelsTakeAnyLength) {
  on_every_target([] {
    for (const int64_t n : {1, 7, 32, 65, 1030, 2500}) {
      check_row<float>(n);
      check_row<double>(n);
    }
  });
}

// Every fourth is `special`.
Tensor class_labels(const Shape& shape, int64_t special) {
  std::vector<int64_t> labels(shape.size());
  for (int64_t i = 0; i < shape.size(); ++i) labels[i] = i % 4 == 1 ? special : i * 977 % kClasses;
  return Tensor::from(shape, labels);
}

TensorMap scores_and(const Tensor& labels) {
  return {{"x", random_tensor({kBatch, kLength, kClasses}, 1, -6, 6)}, {"labels", labels}};
}

void reshape_to(Net& net, const std::string& from, const std::string& to, const std::vector<int64_t>& shape) {
  add(net, "Reshape", {from, add_integers(net, shape)}, {to});
}

// The plan agrees with the interpreter, and makes one tensor as large as the scores: their gradient.
void expect_fused(const Net& net, const TensorMap& inputs) {
  const Net training = differentiate(net, {.losses = {"loss"}, .wrt = {"x"}}).net;
  Planned plan = planned(training, inputs, {"loss", "x_grad"});
  EXPECT_EQ(plan.steps["CrossEntropy"], 1);
  EXPECT_LT(plan.made, inputs.at("x").byte_size() * 11 / 10);
  const TensorMap expected = interpreted(training, inputs, {"loss", "x_grad"});
  const TensorMap actual = compiled(training, inputs, {"loss", "x_grad"});
  EXPECT_TRUE(is_close(actual.at("loss"), expected.at("loss"), 1e-6));
  EXPECT_TRUE(is_close(actual.at("x_grad"), expected.at("x_grad"), 1e-7));
}

const Arguments kIgnoring{{"ignore_index", -100}};

Net loss_of_rows() {
  Net net;
  reshape_to(net, "x", "rows", {-1, kClasses});
  add_onnx(net, "SoftmaxCrossEntropyLoss", {"rows", "labels"}, {"loss"}, kIgnoring);
  return net;
}

TEST(CrossEntropy, OfRowsWithIgnoredLabels) {
  TensorMap inputs = scores_and(class_labels({kBatch * kLength}, -100));
  expect_fused(loss_of_rows(), inputs);
  inputs["labels"] = inputs["labels"].cast(DType::kInt32);
  inputs["x"] = inputs["x"].cast(DType::kFloat64);
  expect_fused(loss_of_rows(), inputs);
}

TEST(CrossEntropy, OfShiftedScores) {
  for (const int64_t start : {0, 1}) {
    Net net;
    add(net, "Slice",
        {"x", add_integers(net, {start}), add_integers(net, {start + kLength - 1}), add_integers(net, {1})},
        {"shifted"});
    reshape_to(net, "shifted", "rows", {-1, kClasses});
    add_onnx(net, "SoftmaxCrossEntropyLoss", {"rows", "labels"}, {"loss"}, kIgnoring);
    expect_fused(net, scores_and(class_labels({kBatch * (kLength - 1)}, -100)));
  }
}

TEST(CrossEntropy, OfTransposedScoresAsOneOperatorOrTwo) {
  for (const bool is_split : {false, true}) {
    Net net;
    add_onnx(net, "Transpose", {"x"}, {"t"}, {{"perm", {0, 2, 1}}});
    if (is_split) add_onnx(net, "LogSoftmax", {"t"}, {"t"}, {{"axis", 1}});
    add_onnx(net, is_split ? "NegativeLogLikelihoodLoss" : "SoftmaxCrossEntropyLoss", {"t", "labels"}, {"loss"},
             kIgnoring);
    expect_fused(net, scores_and(class_labels({kBatch, kLength}, -100)));
  }
}

TEST(CrossEntropy, OfTransposedLogProbabilities) {
  Net net;
  add_onnx(net, "LogSoftmax", {"x"}, {"y"}, {{"axis", -1}});
  add_onnx(net, "Transpose", {"y"}, {"t"}, {{"perm", {0, 2, 1}}});
  add_onnx(net, "NegativeLogLikelihoodLoss", {"t", "labels"}, {"loss"}, kIgnoring);
  TensorMap inputs = scores_and(class_labels({kBatch, kLength}, -100));
  expect_fused(net, inputs);

  // Here the rows change places too.
  net.operators[1].arguments = {{"perm", {1, 2, 0}}};
  inputs["labels"] = inputs["labels"].reshaped({kLength, kBatch});
  EXPECT_TRUE(
      plan_agrees(differentiate(net, {.losses = {"loss"}, .wrt = {"x"}}).net, inputs, {"loss", "x_grad"}, 1e-6));
}

TEST(CrossEntropy, OfGatheredLogProbabilitiesWithIndicesFromTheEnd) {
  Net net;
  add_onnx(net, "LogSoftmax", {"x"}, {"y"}, {{"axis", -1}});
  reshape_to(net, "y", "rows", {-1, kClasses});
  add_onnx(net, "GatherElements", {"rows", "labels"}, {"own"}, {{"axis", 1}});
  add(net, "ReduceMean", {"own"}, {"loss"});
  expect_fused(net, scores_and(class_labels({kBatch * kLength, 1}, -3)));
}

TEST(CrossEntropy, OfTheCriterion) {
  Net net;
  add(net, "Identity", {"x"}, {"scores"});
  expect_fused(with_criterion(net, Criterion::kCrossEntropy, "labels", "scores"),
               scores_and(class_labels({kBatch, kLength}, -100)));
}

TEST(CrossEntropy, KeepsWhatIsNotFiniteInItsRow) {
  Net net;
  reshape_to(net, "x", "rows", {-1, kClasses});
  add_onnx(net, "SoftmaxCrossEntropyLoss", {"rows", "labels"}, {"loss"},
           {{"ignore_index", -100}, {"reduction", "none"}});
  TensorMap inputs = scores_and(class_labels({kBatch * kLength}, -100));
  auto* const x = inputs["x"].mutable_data<float>();
  x[0] = -INFINITY;       // at its label
  x[kClasses + 5] = NAN;  // in a row that is ignored
  x[2 * kClasses] = NAN;
  x[3 * kClasses] = INFINITY;
  std::fill_n(x + 4 * kClasses, 2 * kClasses, -INFINITY);
  expect_fused(net, inputs);
}

TEST(CrossEntropy, RefusesALabelOutOfRange) {
  const TensorMap inputs = scores_and(class_labels({kBatch * kLength}, kClasses));
  EXPECT_TRUE(fails_with([&] { compiled(loss_of_rows(), inputs, {"loss"}); },
                         {"SoftmaxCrossEntropyLoss", "label 4099 is out of range"}));
}

TEST(CrossEntropy, LeavesScoresThatAreFetchedAsTheyWere) {
  Net net;
  add(net, "Neg", {"x"}, {"scores"});
  reshape_to(net, "scores", "rows", {-1, kClasses});
  add_onnx(net, "SoftmaxCrossEntropyLoss", {"rows", "labels"}, {"loss"});
  EXPECT_TRUE(plan_agrees(differentiate(net, {.losses = {"loss"}, .wrt = {"x"}}).net,
                          scores_and(class_labels({kBatch * kLength}, 0)), {"scores", "x_grad"}));
}

}  // namespace
}  // namespace backflow::test
