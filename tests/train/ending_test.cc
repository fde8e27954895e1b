// Criteria find the logits behind a model's last softmax, wherever that is.
#include <backflow/model.h>

#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

// The softmax of these rounds to 0 and 1, so only the logits give a loss of 1000.
const TensorMap kMostWrong{{"x", floats({1, 2}, {-125, 125})}, {"t", ints({0})}, {"yes", Tensor::scalar(true)}};

TEST(Endings, AreFollowedThroughALoopAndABranchWithoutElse) {
  Net net{.outputs = {"y"}};
  net.add("ConstantFill", {}, {"n"}, {{"value", 0.0}});
  net.add("ConstantFill", {}, {"two"}, {{"value", 2.0}});
  net.add_while(
      "go", [](Net& test) { test.add("LT", {"n", "two"}, {"go"}); },
      [](Net& body) {
        body.add("Add", {"x", "x"}, {"x"});
        body.add_if("yes", [](Net& branch) { branch.add("Softmax", {"x"}, {"p"}); });
        body.add("Flatten", {"p"}, {"y"});
        body.add("ConstantFill", {}, {"one"}, {{"value", 1.0}});
        body.add("Add", {"n", "one"}, {"n"});
      });
  const Net judged = with_criterion(net, Criterion::kCrossEntropy, "t");
  const Net training = differentiate(judged, {.losses = {"loss"}, .wrt = {"x"}}).net;
  for (const auto run : {interpreted, compiled}) {
    const TensorMap got = run(training, kMostWrong, {"loss", "x_grad"});
    EXPECT_EQ(got.at("loss").item<double>(), 1000);
    EXPECT_EQ(got.at("x_grad"), floats({1, 2}, {-4, 4}));
  }
}

TEST(Endings, AreSeenThroughWhateverOnlyPassesThemOn) {
  for (const char* type : {"Sum", "Max", "Copy", "StopGradient"}) {
    Net net;
    net.add("Softmax", {"x"}, {"p"});
    net.add(type, {"p"}, {"y"});
    const Net judged = with_criterion(net, Criterion::kCrossEntropy, "t");
    EXPECT_EQ(compiled(judged, kMostWrong, {"loss"}).at("loss").item<double>(), 250) << type;
  }
}

TEST(Endings, AreSeenThroughCastsBetweenFloats) {
  const auto to = [](const Text& type) { return node("Cast", "p", "y", attribute("to", "i: " + type)); };
  // Neither float16 nor bfloat16 holds these logits.
  const TensorMap inputs{{"x", floats({1, 2}, {-2049, 70000})}, {"t", ints({0})}};
  for (const Text& ending : {to("1"), to("10"), to("11"), to("16"), node("CastLike", "p x", "y")}) {
    const Net net = load_model(graph("x", node("Softmax", "x", "p") + ending, "y"));
    const Net judged = with_criterion(net, Criterion::kCrossEntropy, "t");
    EXPECT_EQ(compiled(judged, inputs, {"loss"}).at("loss").item<double>(), 72049) << ending;
    const Tensor probabilities = floats({1, 2}, {0.25, 0.75});
    EXPECT_EQ(class_probabilities(net, "y", probabilities), probabilities) << ending;
  }
}

TEST(Endings, InsideACallAreRefused) {
  Net function{.inputs = {"a"}, .outputs = {"p"}};
  function.add("Softmax", {"a"}, {"p"});
  Net net;
  net.add("Call", {"x"}, {"y"}, {{"net", function}});
  EXPECT_TRUE(fails_with([&] { with_criterion(net, Criterion::kCrossEntropy, "t"); }, {"inside Call \"y\""}));

  // Its own blobs may have any name, even that of the target.
  *net.operators[0].subnet("net") = {.operators = {{"Negative", {"a"}, {"t"}}}, .inputs = {"a"}, .outputs = {"t"}};
  const Net judged = with_criterion(net, Criterion::kCrossEntropy, "t");
  EXPECT_EQ(compiled(judged, kMostWrong, {"loss"}).at("loss").item<double>(), 0);
}

}  // namespace
}  // namespace backflow::test
