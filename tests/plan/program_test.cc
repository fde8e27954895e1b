// What a compiled program promises about memory, faults and threads.
#include <backflow/trace.h>
#include <backflow/train.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>

#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace {

std::atomic<int64_t> allocations = 0;

void* counted(size_t bytes, size_t alignment) {
  ++allocations;
  return std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
}

}  // namespace

void* operator new(size_t bytes) { return counted(bytes, alignof(std::max_align_t)); }
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return operator new(bytes); }
void* operator new(size_t bytes, std::align_val_t to) { return counted(bytes, static_cast<size_t>(to)); }
void* operator new(size_t bytes, std::align_val_t to, const std::nothrow_t& /*tag*/) noexcept {
  return operator new(bytes, to);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*to*/) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*to*/) noexcept { std::free(memory); }

namespace backflow::test {
namespace {

// A convolution, a branch, a loop whose state grows, and a classifier.
Net model() {
  Net net;
  net.add("Conv", {"x", "filters"}, {"h"}, {{"kernel", 3}});
  net.add("Relu", {"h"}, {"h"});
  net.add("MaxPool", {"h"}, {"h"}, {{"kernel", 2}, {"stride", 2}});
  net.add("Flatten", {"h"}, {"h"});
  net.add("Dropout", {"h"}, {"h", "mask"}, {{"ratio", 0.25}, {"is_test", 0}});
  net.add_if("c", [](Net& branch) { branch.add("FC", {"h", "w", "b"}, {"h"}); });
  net.add("Copy", {"h"}, {"history"});
  net.add("ConstantFill", {}, {"i"}, {{"value", 0}, {"dtype", 10}});
  net.add_while(
      "go", [](Net& test) { test.add("LT", {"i", "trips"}, {"go"}); },
      [](Net& body) {
        body.add("FC", {"h", "w", "b"}, {"h"});
        body.add("Tanh", {"h"}, {"h"});
        body.add("Concat", {"history", "h"}, {"history", "sizes"}, {{"axis", 0}});
        body.add("Sin", {"history"}, {"history"});
        body.add("Increment", {"i"}, {"i"}).domain = "backflow";
      });
  net.add("ReduceMean", {"history"}, {"summary"}, {{"axes", {0}}});
  net.add("Add", {"h", "summary"}, {"h"});
  net.add("SoftmaxWithLoss", {"h", "label"}, {"probability", "loss"});
  return net;
}

TensorMap weights() {
  return {{"filters", random_tensor({2, 1, 3, 3}, 1)}, {"w", random_tensor({8, 8}, 2)}, {"b", random_tensor({8}, 3)}};
}

TensorMap batch(int64_t rows, int64_t trips = 3) {
  return {{"x", random_tensor({rows, 1, 6, 6}, rows)},
          {"label", Tensor::full(DType::kInt32, {rows}, 1)},
          {"c", Tensor::scalar(trips % 2 == 0)},
          {"trips", Tensor::scalar(trips)}};
}

template <class Optimizer>
Net training_step(const Optimizer& optimizer) {
  const auto [net, gradients] = differentiate(model(), {.losses = {"loss"}, .wrt = {"filters", "w", "b"}});
  return optimizer.apply(net, gradients);
}

TEST(Program, ASteadyStepAllocatesNothing) {
  for (const Net& step : {training_step(Sgd{}), training_step(Adam{})}) {
    const Program program = compile(step, {.fetch = {"loss"}});
    const std::array batches{batch(4, 3), batch(4, 6), batch(3, 0)};
    Workspace workspace;
    workspace.set(weights());
    const auto allocations_in_rounds = [&](int rounds) {
      const int64_t before = allocations;
      for (size_t i = 0; i < rounds * batches.size(); ++i) {
        workspace.set(batches[i % batches.size()]);
        program.run(workspace);
      }
      return allocations - before;
    };
    EXPECT_GT(allocations_in_rounds(3), 0);
    EXPECT_EQ(allocations_in_rounds(5), 0);
  }
}

TEST(Program, NorDoesAStepOfTheTrainer) {
  Net net;
  net.add("Gather", {"table", "rows"}, {"found"});
  net.add("AveragedLoss", {"found"}, {"loss"});
  Workspace workspace;
  workspace.set("table", random_tensor({9, 5}, 1));
  int64_t before = 0;
  int steps_that_allocated = 0;
  TrainOptions options{.update = {.clip_norm = 1}, .schedule = Schedule::kCosine, .batch = 2};
  options.on_step = [&](const Progress&) { steps_that_allocated += std::exchange(before, allocations) != allocations; };
  train(net, workspace, {{"rows", Tensor::zeros(DType::kInt32, {200})}}, options);
  EXPECT_LT(steps_that_allocated, 10);  // The first few make plans, and once a second the state is set aside.
}

TEST(Program, NorDoesACompiledFunctionOfAFewScalars) {
  const Parameter scale("scale", Tensor::scalar(2.0));
  const auto f = jit([&](const Array& a, const Array& b, const Array& c) { return std::pair(a * b + c, c * scale); });
  const Array a = Tensor::scalar(3.0);
  const Tensor b = Tensor::scalar(4.0);
  int64_t before = 0;
  for (int c = 0; c < 10; ++c) {
    if (c == 5) before = allocations;
    const auto [sum, scaled] = f(a, b, c);
    EXPECT_EQ(sum.item<double>(), 12 + c);
    EXPECT_EQ(scaled.item<double>(), 2 * c);
  }
  EXPECT_EQ(allocations, before);

  // More buffers go in than come out.
  const auto total = jit([](const Array& x, const Array& y, const Array& z) { return x + y + z; });
  for (int z = 0; z < 200; ++z) {
    if (z == 5) before = allocations;
    EXPECT_EQ(total(1, 2, z).item<int64_t>(), 3 + z);
  }
  EXPECT_EQ(allocations, before);
}

TEST(Program, UpdatesInPlaceButNeverWhatOthersHold) {
  const Program program = compile(training_step(Sgd{}), {.fetch = {"loss"}});
  Workspace workspace;
  workspace.set(weights());
  workspace.set(batch(4));
  const void* memory = workspace.tensor("w").bytes();
  program.run(workspace);
  EXPECT_EQ(workspace.tensor("w").bytes(), memory);
  EXPECT_NE(workspace.tensor("w"), weights()["w"]);

  const std::vector<float> values = workspace.tensor("w").to_vector<float>();
  Workspace child(&workspace);
  program.run(child);
  EXPECT_NE(child.tensor("w").to_vector<float>(), values);
  EXPECT_EQ(workspace.tensor("w").to_vector<float>(), values);

  const Tensor held = workspace.tensor("w");
  program.run(workspace);
  EXPECT_EQ(held.to_vector<float>(), values);
  EXPECT_EQ(workspace.tensor("w"), child.tensor("w"));
}

TEST(Program, AFaultEvenAfterTheUpdatesLeavesTheWorkspaceAsItWas) {
  Net step = training_step(Sgd{});
  step.add("Gather", {"b", "place"}, {"picked"});
  const Program program = compile(step, {.fetch = {"loss", "picked"}});
  Workspace workspace;
  workspace.set(weights());
  workspace.set(batch(4));
  workspace.set("place", ints({99}));
  EXPECT_TRUE(fails_with([&] { program.run(workspace); }, {"Gather", "99", "\"place\""}));
  for (const auto& [name, tensor] : weights()) EXPECT_EQ(workspace.tensor(name), tensor);
  EXPECT_FALSE(workspace.has("loss"));

  workspace.set("place", ints({1}));
  program.run(workspace);
  EXPECT_EQ(workspace.tensor("picked").item<float>(), workspace.tensor("b").data<float>()[1]);
}

TEST(Program, FollowsTheInterpreterThroughManyShapes) {
  const Net step = training_step(Momentum{});
  const Program program = compile(step, {.fetch = {"loss"}});
  Workspace planned;
  Workspace interpreted;
  for (Workspace* workspace : {&planned, &interpreted}) workspace->set(weights());
  for (int64_t i = 0; i < 24; ++i) {
    for (Workspace* workspace : {&planned, &interpreted}) workspace->set(batch(1 + i % 20, i % 3));
    program.run(planned);
    run(step, interpreted);
  }
  for (const char* name : {"loss", "filters", "w", "b"})
    EXPECT_TRUE(is_close(planned.tensor(name), interpreted.tensor(name), 1e-4));
}

TEST(Program, MeetsMoreShapesThanItKeepsPlans) {
  Net net;
  net.add("SumElements", {"x"}, {"y"});
  const Program program = compile(net, {.fetch = {"y"}});
  Workspace workspace;
  for (int64_t turn = 0; turn < 700; ++turn) {
    workspace.set("x", Tensor::full(DType::kFloat32, {turn % 600}, 1));
    program.run(workspace);
    ASSERT_EQ(workspace.tensor("y").item<float>(), turn % 600);
  }
}

TEST(Program, ThreadsShareItAndRepeatBitForBit) {
  const Program program = compile(training_step(Adam{}), {.fetch = {"loss"}});
  Workspace shared;
  shared.set(weights());
  std::array<Tensor, 4> results;
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (Tensor& result : results) {
      threads.emplace_back([&] {
        Workspace own(&shared);
        for (int64_t i = 0; i < 40; ++i) {
          own.set(batch(2 + i % 3, i % 4));
          program.run(own);
        }
        result = own.tensor("w");
      });
    }
  }
  for (const Tensor& result : results) EXPECT_EQ(result, results[0]);
  EXPECT_NE(results[0], weights()["w"]);
  EXPECT_EQ(shared.tensor("w"), weights()["w"]);
}

TEST(Program, StoresOnlyFetchesAndStateAndNeedsOnlyWhatTheyRead) {
  Net net;
  net.add("Sin", {"x"}, {"between"});
  net.add("Cos", {"between"}, {"y"});
  net.add("Add", {"total", "x"}, {"total"});
  net.add("Sub", {"y", "never_fed"}, {"loss"});
  Workspace workspace;
  workspace.set({{"x", Tensor::scalar(2.0F)}, {"total", Tensor::scalar(1.0F)}});
  compile(net, {.fetch = {"y"}, .keep_state = false}).run(workspace);
  EXPECT_EQ(workspace.tensor("total").item<float>(), 1);
  compile(net, {.fetch = {"y"}}).run(workspace);
  EXPECT_EQ(workspace.tensor("total").item<float>(), 3);
  EXPECT_EQ(workspace.names(), (std::vector<std::string>{"total", "x", "y"}));
}

}  // namespace
}  // namespace backflow::test
