// Steps that are small beside their weights, and weights that a step does not use.
#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cmath>
#include <thread>

#include "tests/support/nets.h"

namespace backflow::test {
namespace {

constexpr int64_t kTerms = 1 << 14;
constexpr double kTinyRate = 0x1p-30;  // One term is a 64th of the spacing of floats below 1.

// How far one step of SGD moves each element of "w", which starts as ones.
std::vector<double> movement(const Net& net, const Shape& shape, const TensorMap& inputs) {
  const Differentiated training = differentiate(net, {.losses = {"y"}, .wrt = {"w"}});
  Workspace workspace;
  workspace.set(inputs);
  workspace.set("w", Tensor::full(DType::kFloat32, shape, 1));
  compile(Sgd{.rate = kTinyRate}.apply(training.net, training.gradients), {}).run(workspace);
  std::vector<double> moved = workspace.tensor("w").to_vector<double>();
  for (double& element : moved) element = 1 - element;
  return moved;
}

TEST(SmallSteps, RepeatedIndicesAreSummedBeforeTheyMeetTheTable) {
  const std::vector<double> expected{0, 0, kTerms * kTinyRate, kTerms * kTinyRate};
  const TensorMap inputs{{"rows", Tensor::full(DType::kInt64, {kTerms}, 1)}, {"lengths", ints({kTerms - 3, 3})}};
  Net rows;
  rows.add("Gather", {"w", "rows"}, {"y"});
  EXPECT_EQ(movement(rows, {2, 2}, inputs), expected);
  Net bags;
  bags.add("SparseLengthsSum", {"w", "rows", "lengths"}, {"y"});
  EXPECT_EQ(movement(bags, {2, 2}, inputs), expected);
}

TEST(SmallSteps, SoAreTheLookupsOfOneTable) {
  Net net;
  net.add("Gather", {"w", "rows"}, {"y"});
  for (int i = 1; i < 32; ++i) {
    net.add("Gather", {"w", "rows"}, {"found"});
    net.add("Add", {"y", "found"}, {"y"});
  }
  EXPECT_EQ(movement(net, {2, 1}, {{"rows", ints({1, 1, 1, 1})}}), (std::vector<double>{0, 128 * kTinyRate}));
}

TEST(SmallSteps, SoAreTheRowsOfABatch) {
  Net net;
  net.add("MatMul", {"x", "w"}, {"y"});
  const TensorMap inputs{{"x", Tensor::full(DType::kFloat32, {kTerms, 3}, 1.0 / 32)}};
  EXPECT_EQ(movement(net, {3, 32}, inputs), std::vector<double>(96, kTerms * kTinyRate / 32));
}

// A float32 that took these terms one by one would be off by 1%.
TEST(SmallSteps, AMillionRepeatsKeepTheirSum) {
  constexpr int64_t kMillion = 1'000'000;
  Net net;
  net.add("Gather", {"w", "rows"}, {"found"});
  net.add("Scale", {"found"}, {"y"}, {{"scale", 0.1}});
  const std::vector<double> moved = movement(net, {1, 1}, {{"rows", Tensor::zeros(DType::kInt64, {kMillion})}});
  EXPECT_NEAR(moved[0], 0.1 * kMillion * kTinyRate, 0x1p-24);
}

// loss = x * (rare if x < 0, else common), where each is a [1, 1] matrix. `rare` is also read as a table.
Net two_experts(bool looks_up) {
  Net net;
  net.add("SumElements", {"x"}, {"total"});
  net.add("ConstantFill", {}, {"zero"}, {{"value", 0.0}});
  net.add("LT", {"total", "zero"}, {"is_negative"});
  net.add_if(
      "is_negative",
      [&](Net& branch) {
        if (!looks_up) return void(branch.add("MatMul", {"x", "rare"}, {"y"}));
        branch.add("ConstantFill", {}, {"row"}, {{"value", 0}, {"dtype", 10}, {"shape", std::vector<int64_t>{1}}});
        branch.add("Gather", {"rare", "row"}, {"found"});
        branch.add("Mul", {"x", "found"}, {"y"});
      },
      [](Net& branch) { branch.add("MatMul", {"x", "common"}, {"y"}); });
  net.add("SumElements", {"y"}, {"loss"});
  return net;
}

struct ExpertWeights : Workspace {
  ExpertWeights() { set({{"rare", floats({1, 1}, {2})}, {"common", floats({1, 1}, {2})}}); }
};

TEST(UnusedWeights, TakeTheStepsOfARunThatHasOnlyTheirBatches) {
  const Optimizer optimizers[] = {Sgd{0.1, 0.5}, Momentum{.rate = 0.1}, Adagrad{0.1, 1e-10, 0.5}, Adam{.rate = 0.1},
                                  AdamW{.rate = 0.1, .weight_decay = 0.5}};
  for (const Optimizer& optimizer : optimizers) {
    for (const int way : {0, 1, 2, 3, 4}) {
      const Differentiated training =
          differentiate(two_experts(way % 2 == 1), {.losses = {"loss"}, .wrt = {"common", "rare"}});
      const UpdateOptions options{.clip_norm = way < 2 ? 0.0 : 2.0};
      const Net step = std::visit(
          [&](const auto& chosen) { return chosen.apply(training.net, training.gradients, options); }, optimizer);
      const Program program = compile(parse_net(to_text(step)), {});
      const auto rare_after = [&](const std::vector<float>& batches) {
        ExpertWeights workspace;
        for (const float x : batches) {
          workspace.set("x", floats({1, 1}, {x}));
          way == 4 ? run(step, workspace) : program.run(workspace);
        }
        return workspace.tensor("rare").item<float>();
      };
      EXPECT_EQ(rare_after({1, 2, 3}), 2) << optimizer.index() << " " << way;
      EXPECT_EQ(rare_after({1, -1, 2, 3, -3, 1}), rare_after({-1, -3})) << optimizer.index() << " " << way;
      EXPECT_NE(rare_after({-1, -3}), 2);
    }
  }
}

TEST(UnusedWeights, AreNotThoseWhoseGradientIsZero) {
  ExpertWeights workspace;
  train(two_experts(false), workspace, {{"x", floats({1, 1}, {0})}}, {.optimizer = Sgd{0.5, 0.5}});
  EXPECT_EQ(workspace.tensor("common").item<float>(), 1.5);
  EXPECT_EQ(workspace.tensor("rare").item<float>(), 2);
}

// The first step of Adam moves a weight by the rate, and so does each later one with the same gradient.
TEST(UnusedWeights, AreThoseThatNoRowUsed) {
  for (const bool looks_up : {false, true}) {
    const auto rare_after = [&](const std::vector<float>& x) {
      ExpertWeights workspace;
      train(two_experts(looks_up), workspace, {{"x", floats({std::ssize(x), 1}, x)}},
            {.optimizer = Adam{.rate = 0.1}, .batch = 2, .epochs = 3, .per_example = true});
      return workspace.tensor("rare").item<double>();
    };
    EXPECT_EQ(rare_after({1, 2, 3, 4}), 2);
    EXPECT_NEAR(rare_after({1, 2, 3, -1, 4, 5}), 2.3, 1e-5);
  }
}

TEST(UnusedWeights, AreThoseThatNoProcessUsed) {
  std::barrier meeting(2);
  std::array<Tensor, 2> offered;
  std::array<double, 2> rare{};
  const auto work = [&](int rank) {
    const auto sum = [&](Tensor& mine) {
      offered[rank] = mine;
      meeting.arrive_and_wait();
      std::vector<double> total = offered[0].to_vector<double>();
      std::ranges::transform(total, offered[1].to_vector<double>(), total.begin(), std::plus());
      meeting.arrive_and_wait();
      mine = Tensor::from(mine.shape(), total).cast(mine.dtype());
    };
    ExpertWeights workspace;
    train(two_experts(false), workspace, {{"x", floats({6, 1}, {1, 2, 3, -1, 4, 5})}},
          {.optimizer = Adam{.rate = 0.1}, .batch = 2, .epochs = 3, .peers = {rank, 2, sum}});
    rare[rank] = workspace.tensor("rare").item<double>();
  };
  std::thread second(work, 1);
  work(0);
  second.join();
  EXPECT_NEAR(rare[0], 2.3, 1e-5);
  EXPECT_EQ(rare[0], rare[1]);
}

TEST(UnusedWeights, AreSkippedByAnUpdater) {
  const Parameter rare("rare", Tensor::scalar(2.0F)), common("common", Tensor::scalar(2.0F));
  const auto loss = [&](const Array& x) { return cond(x < 0, [&] { return x * rare; }, [&] { return x * common; }); };
  const auto gradients = jit(grad(loss, std::vector{rare, common}));
  nn::Updater update({rare, common}, Adam{.rate = 0.1});
  for (const float x : {1.0F, -1.0F, 1.0F, 1.0F, -1.0F}) update(gradients(Array(Tensor::scalar(x))));
  EXPECT_NEAR(rare.tensor().item<double>(), 2.2, 1e-5);
  EXPECT_NEAR(common.tensor().item<double>(), 1.7, 1e-5);
}

TEST(StepCounts, StartAtZeroForAWeightThatJoinsAndElseAtTheOneThatWasShared) {
  const Net step = Adam{}.apply({}, {{"a", "g"}, {"b", "g"}, {"c", "g"}});
  Workspace workspace;
  for (const std::string name : {"a", "b", "c", "g", "backflow/optimizer/mean/a", "backflow/optimizer/mean/b"}) {
    workspace.set(name, Tensor::scalar(1.0F));
  }
  workspace.set("backflow/optimizer/step/a", Tensor::scalar<int64_t>(7));
  compile(step, {}).run(workspace);
  for (const auto& [name, count] : {std::pair<std::string, int64_t>("a", 8), {"b", 8}, {"c", 1}}) {
    EXPECT_EQ(workspace.tensor("backflow/optimizer/step/" + name).item<int64_t>(), count) << name;
  }
}

}  // namespace
}  // namespace backflow::test
