// Call: a subnet as a function, with or without a gradient rule of its own.
#include <backflow/io.h>

#include <cmath>

#include "controlflow/lift.h"
#include "controlflow/writer.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

Net function(std::vector<std::string> inputs, std::vector<std::string> outputs, const Net::Body& body) {
  Net net{.inputs = std::move(inputs), .outputs = std::move(outputs)};
  body(net);
  return net;
}

// r = a * sin(b), three times over, in a loop. Its locals have the names of the caller's blobs.
Net looping_function() {
  return function({"a", "b"}, {"r"}, [](Net& net) {
    net.add("ConstantFill", {}, {"x"}, {{"value", 0.0}});
    net.add("ConstantFill", {}, {"three"}, {{"value", 3.0}});
    net.add("Copy", {"a"}, {"r"});
    net.add_while(
        "go", [](Net& test) { test.add("LT", {"x", "three"}, {"go"}); },
        [](Net& body) {
          body.add("Sin", {"b"}, {"w"});
          body.add("Mul", {"r", "w"}, {"r"});
          body.add("ConstantFill", {}, {"one"}, {{"value", 1.0}});
          body.add("Add", {"x", "one"}, {"x"});
        });
  });
}

// y = x * x, but its rule halves the incoming gradient until that is under 1, and does not look at x.
Net with_own_rule() {
  const Net square = function({"a"}, {"r"}, [](Net& net) { net.add("Mul", {"a", "a"}, {"r"}); });
  const Net rule = function({"a", "r", "dr"}, {"dr"}, [](Net& net) {
    net.add("ConstantFill", {}, {"one"}, {{"value", 1.0}});
    net.add_while(
        "go", [](Net& test) { test.add("GE", {"dr", "one"}, {"go"}); },
        [](Net& body) { body.add("Scale", {"dr"}, {"dr"}, {{"scale", 0.5}}); });
  });
  Net net;
  net.add("Call", {"x"}, {"y"}, {{"net", square}, {"backward_net", rule}});
  return net;
}

const TensorMap kPoint{{"x", floats({}, {2})}, {"w", floats({}, {0.5})}};

TEST(Calls, KeepTheirBlobsToThemselves) {
  Net net;
  net.add("Call", {"x", "w"}, {"y"}, {{"net", looping_function()}});
  net.add("Add", {"y", "x"}, {"z"});
  for (const auto run : {interpreted, compiled}) {
    EXPECT_NEAR(run(net, kPoint, {"z"}).at("z").item<double>(), 2 * std::pow(std::sin(0.5), 3) + 2, 1e-6);
  }
}

TEST(Calls, HaveTheDerivativesOfTheirNetWhereverTheyStand) {
  const Net outer = function({"p", "q"}, {"s", "p"}, [](Net& net) {
    net.add("Call", {"p", "p"}, {"t"}, {{"net", looping_function()}});
    net.add("Call", {"t", "q"}, {"s"}, {{"net", looping_function()}});
  });
  Net net;
  net.add_if("yes", [&](Net& branch) { branch.add("Call", {"x", "w"}, {"x", "w"}, {{"net", outer}}); });
  net.add("Mul", {"x", "w"}, {"loss"});
  TensorMap inputs = kPoint;
  inputs["yes"] = Tensor::scalar(true);
  EXPECT_TRUE(gradients_hold(net, inputs, {.losses = {"loss"}, .wrt = {"x", "w"}}));
  const Net training = differentiate(net, {.losses = {"loss"}, .wrt = {"x"}}).net;
  EXPECT_TRUE(std::ranges::any_of(training.operators, [](const Operator& op) {
    return op.type == "If" && !op.is_gradient &&
           std::ranges::count(op.subnet("then_net")->operators, "Call", &Operator::type) == 1;
  }));
}

TEST(Calls, DrawTheSameNumbersAgainInTheBackwardPass) {
  const Net drop = function({"a"}, {"r"}, [](Net& net) { net.add("Dropout", {"a"}, {"r", "mask"}, {{"is_test", 0}}); });
  Net net;
  net.add("Call", {"x"}, {"y"}, {{"net", drop}});
  net.add("Call", {"x"}, {"other"}, {{"net", drop}});
  const Net training = differentiate(net, {.losses = {"y"}, .wrt = {"x"}}).net;
  for (const auto run : {interpreted, compiled}) {
    const TensorMap got = run(training, {{"x", Tensor::full(DType::kFloat32, {64}, 1)}}, {"y", "other", "x_grad"});
    EXPECT_EQ(got.at("x_grad"), got.at("y"));
    EXPECT_NE(got.at("other"), got.at("y"));
  }
}

TEST(Calls, TakeTheirGradientFromBackwardNet) {
  Net net = with_own_rule();
  net.add("Scale", {"y"}, {"loss"}, {{"scale", 5.0}});
  const Net training =
      parse_net(to_text(differentiate(parse_net(to_text(net)), {.losses = {"loss"}, .wrt = {"x"}}).net));
  for (const auto run : {interpreted, compiled}) {
    const TensorMap got = run(training, kPoint, {"loss", "x_grad"});
    EXPECT_EQ(got.at("loss").item<double>(), 20);
    EXPECT_EQ(got.at("x_grad").item<double>(), 5.0 / 8);
  }
}

TEST(Calls, HaveARuleThatCanBeDifferentiated) {
  Net net = with_own_rule();
  net.add("Mul", {"y", "w"}, {"loss"});
  const Differentiated first = differentiate(net, {.losses = {"loss"}, .wrt = {"x"}});
  const Differentiated second = differentiate(first.net, {.losses = {"x_grad"}, .wrt = {"w"}});
  const TensorMap inputs{{"x", floats({}, {2})}, {"w", floats({}, {3})}};
  EXPECT_EQ(compiled(second.net, inputs, {"w_grad"}).at("w_grad").item<double>(), 0.25);
}

TEST(Calls, DoNotRunTheirRuleWithoutAGradient) {
  Net net = with_own_rule();
  net.add_if("yes", [](Net& branch) { branch.add("Copy", {"y"}, {"w"}); });
  const Net training = differentiate(net, {.losses = {"w"}, .wrt = {"x"}}).net;
  for (const bool is_taken : {true, false}) {
    TensorMap inputs = kPoint;
    inputs["yes"] = Tensor::scalar(is_taken);
    for (const auto run : {interpreted, compiled}) {
      EXPECT_EQ(run(training, inputs, {"x_grad"}).at("x_grad").item<double>(), is_taken ? 0.5 : 0);
    }
  }
}

TEST(Calls, GiveTheirRuleZerosForAnOutputWithoutAGradient) {
  const Net both = function({"a"}, {"r", "s"}, [](Net& net) {
    net.add("Sin", {"a"}, {"r"});
    net.add("Dropout", {"a"}, {"s", "mask"}, {{"is_test", 0}});
  });
  const Net rule = function({"a", "r", "s", "dr", "ds"}, {"da"}, [](Net& net) {
    net.add("Exp", {"ds"}, {"e"});
    net.add("Sum", {"dr", "e", "a"}, {"da"});
  });
  Net net;
  net.add("Call", {"x"}, {"y", "z"}, {{"net", both}, {"backward_net", rule}});
  const Net training = differentiate(net, {.losses = {"y"}, .wrt = {"x"}}).net;
  EXPECT_EQ(compiled(training, kPoint, {"x_grad"}).at("x_grad").item<double>(), 1 + 1 + 2);
}

TEST(Calls, SurviveTheWayThroughAGraph) {
  const Net net = with_own_rule();
  const std::vector<std::string> results{"y"};
  const Net written = to_net(Lifted(net, {}, results, Lifted::PassedOn::kAsItself, Lifted::Calls::kKept).graph);
  const Net training = differentiate(written, {.losses = {written.outputs[0]}, .wrt = {"x"}}).net;
  EXPECT_EQ(compiled(training, kPoint, {"x_grad"}).at("x_grad").item<double>(), 0.5);
}

TEST(Calls, AreNamedByTheCheckerIfTheirRuleIsNotTheDerivative) {
  Workspace workspace;
  workspace.set(kPoint);
  const GradientCheck check = check_gradients(with_own_rule(), workspace, {.losses = {"y"}, .wrt = {"x"}});
  EXPECT_NE(check.fault.find("that of Call \"y\""), std::string::npos) << check.fault;
}

TEST(Calls, AreStoredInFormatVersion2) {
  const Net stored = load_net(BACKFLOW_STORED "/straight_through_2.pb");
  const Net training = differentiate(stored, {.losses = {"loss"}, .wrt = {"x"}}).net;
  const TensorMap got = compiled(training, {{"x", floats({}, {2.5})}}, {"loss", "x_grad"});
  EXPECT_EQ(got.at("loss").item<double>(), 2 * 2);
  EXPECT_EQ(got.at("x_grad").item<double>(), 2 + 2);
  EXPECT_NE(to_text(stored).find("backflow_version: 2"), std::string::npos);
  EXPECT_NE(to_text(differentiate(looping_function(), {.losses = {"r"}, .wrt = {"a"}}).net).find("backflow_version: 1"),
            std::string::npos);
}

TEST(Calls, RefuseWhatIsNoFunction) {
  const auto refuses = [](const std::function<void(Operator&)>& spoil, std::string_view cause) {
    Net net = with_own_rule();
    spoil(net.operators[0]);
    const auto checked = fails_with([&] { validate(net); }, {"Call", cause});
    return checked ? fails_with([&] { differentiate(net, {.losses = {"y"}, .wrt = {"x"}}); }, {"Call", cause})
                   : checked;
  };
  EXPECT_TRUE(refuses([](Operator& op) { op.inputs.emplace_back("w"); }, "2 external_input and 1 external_output"));
  EXPECT_TRUE(refuses([](Operator& op) { op.subnet("net")->operators[0].inputs[1] = "x"; }, "needs the blob \"x\""));
  EXPECT_TRUE(refuses([](Operator& op) { op.subnet("net")->outputs = {"y"}; }, "needs the blob \"y\""));
  EXPECT_TRUE(refuses([](Operator& op) { op.subnet("backward_net")->inputs.pop_back(); }, "their gradients"));
  EXPECT_TRUE(refuses([](Operator& op) { op.subnet("backward_net")->inputs[0] = "r"; }, "listed twice"));
  EXPECT_TRUE(
      refuses([](Operator& op) { op.subnet("backward_net")->add("Dropout", {"dr"}, {"dr", "m"}, {{"is_test", 0}}); },
              "random"));

  Net net = with_own_rule();
  net.operators[0].subnet("backward_net")->add("ExpandDims", {"dr"}, {"dr"}, {{"dims", {0}}});
  const Net training = differentiate(net, {.losses = {"y"}, .wrt = {"x"}}).net;
  EXPECT_TRUE(fails_with([&] { compiled(training, kPoint, {"x_grad"}); }, {"what the gradient rule gives"}));
}

}  // namespace
}  // namespace backflow::test
