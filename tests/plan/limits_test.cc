#include <backflow/io.h>
#include <backflow/limits.h>

#include <thread>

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
