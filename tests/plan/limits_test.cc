#include <backflow/io.h>
#include <backflow/limits.h>

#include <thread>

#include "controlflow/interpreter.h"
#include "runtime/buffer_pool.h"
#include "tests/support/errors.h"
#include "tests/support/limits.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

Net endless() {
  Net net;
  net.add_while("go", [](Net& body) { body.add("Sin", {"x"}, {"x"}); }).name = "forever";
  return net;
}

TensorMap start() { return {{"go", Tensor::scalar(true)}, {"x", random_tensor({1000}, 1)}}; }

TEST(Limits, ALoopMayGoRoundAsOftenAsTheLimitAndNoMore) {
  const WithLimit few(Limit::kLoopTrips, 5);
  const Net net = parse_net(R"(op { type: "While" name: "count" input: "go"
    arg { name: "cond_net" n { op { type: "LT" input: ["i", "n"] output: "go" } } }
    arg { name: "loop_net" n { op { type: "Increment" domain: "backflow" input: "i" output: "i" } } } })");
  for (const auto run : {interpreted, compiled}) {
    const auto count_to = [&](int64_t n) {
      return run(net, {{"i", Tensor::scalar<int64_t>(0)}, {"n", Tensor::scalar(n)}}, {"i"});
    };
    EXPECT_EQ(count_to(5).at("i").item<int>(), 5);
    EXPECT_TRUE(fails_with([&] { count_to(6); }, {R"(While "count" (line 1))", "never end", "loop-trips"}));
  }
}

TEST(Limits, AnEndlessTapeNamesItsLoopAndItsMemoryComesBack) {
  const WithLimit few(Limit::kMemoryBytes, 20 << 20);
  const Net training = differentiate(endless(), {.losses = {"x"}, .wrt = {"x"}}).net;
  EXPECT_TRUE(fails_with([&] { compiled(training, start(), {"x_grad"}); }, {R"(While "forever")", "memory-bytes"}));
  EXPECT_EQ(Tensor::zeros(DType::kUint8, {15 << 20}).size(), 15 << 20);
  EXPECT_TRUE(fails_with([] { Tensor::zeros(DType::kUint8, {21 << 20}); }, {"out of memory"}));
}

TEST(Limits, AnEndlessTapeIsCalledEndlessWhileMostMemoryIsFree) {
  const WithLimit few(Limit::kMemoryBytes, 8 << 20);
  const Net training = differentiate(endless(), {.losses = {"x"}, .wrt = {"x"}}).net;
  for (const auto run : {interpreted, compiled}) {
    EXPECT_TRUE(fails_with([&] { run(training, start(), {"x_grad"}); }, {R"(While "forever")", "looks endless"}));
  }
  int64_t most = 0;
  Workspace workspace;
  workspace.set(start());
  const InterpreterHooks gauge{.before_operator = [&](auto&, auto&) { most = std::max(most, bytes_held()); }};
  EXPECT_THROW(interpret(training, workspace, gauge), Error);
  EXPECT_LT(most, 2 << 20);
}

// h * w^1000 at w = 1, on a tape of half the limit.
TEST(Limits, ALongTapeThatFitsIsNotDisturbed) {
  const WithLimit few(Limit::kMemoryBytes, 8 << 20);
  const Net net = parse_net(R"(op { type: "While" input: "go"
    arg { name: "cond_net" n { op { type: "LT" input: ["i", "n"] output: "go" } } }
    arg { name: "loop_net" n { op { type: "Increment" domain: "backflow" input: "i" output: "i" }
                               op { type: "Mul" input: ["h", "w"] output: "h" } } } })");
  const Net training = differentiate(net, {.losses = {"h"}, .wrt = {"w"}}).net;
  const TensorMap inputs{{"i", Tensor::scalar<int64_t>(0)},
                         {"n", Tensor::scalar<int64_t>(1000)},
                         {"h", Tensor::full(DType::kFloat32, {1000}, 1)},
                         {"w", Tensor::scalar(1.0F)}};
  for (const auto run : {interpreted, compiled}) {
    const TensorMap results = run(training, inputs, {"i", "w_grad"});
    EXPECT_EQ(results.at("i").item<int>(), 1000);
    EXPECT_EQ(results.at("w_grad").item<float>(), 1e6);
  }
}

TEST(Limits, ALoopThatDoublesItsStateMayBeEndless) {
  const WithLimit few(Limit::kMemoryBytes, 8 << 20);
  Net net;
  net.add_while("go", [](Net& body) { body.add("Concat", {"x", "x"}, {"x"}, {{"axis", 0}}).domain = "backflow"; });
  EXPECT_TRUE(fails_with([&] { compiled(net, start(), {"x"}); }, {"may be endless", "out of memory"}));
}

TEST(Limits, AnotherThreadCancelsARunAndTheWorkspaceIsAsItWas) {
  const WithLimit none(Limit::kLoopTrips, INT64_MAX);
  Workspace workspace;
  workspace.set(start());
  const Program program = compile(endless(), {.fetch = {"x"}});
  std::atomic<bool> flag = false;
  const std::jthread canceller([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    flag = true;
  });
  {
    const CancelWhen guard(flag);
    EXPECT_THROW(program.run(workspace), Cancelled);
    EXPECT_EQ(workspace.tensor("x"), start().at("x"));
    EXPECT_THROW(run(endless(), workspace), Cancelled);
  }
  workspace.set("go", Tensor::scalar(false));
  EXPECT_NO_THROW(program.run(workspace));
}

}  // namespace
}  // namespace backflow::test
