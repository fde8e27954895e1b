#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include <cmath>

#include "tests/support/errors.h"
#include "train/batches.h"
#include "train/model.h"

namespace backflow {
namespace {

using test::fails_with;

// loss = mean((w - x)^2)
Net distance_net() {
  Net net;
  net.add("Sub", {"w", "x"}, {"error"});
  net.add("Sqr", {"error"}, {"squares"});
  net.add("AveragedLoss", {"squares"}, {"loss"});
  return net;
}

TensorMap rows_of(const std::vector<float>& x) { return {{"x", Tensor::from({std::ssize(x)}, x)}}; }

struct Trainer : testing::Test {
  Trainer() { workspace.set("w", Tensor::scalar(0.0F)); }
  double w() const { return workspace.tensor("w").item<double>(); }

  Workspace workspace;
};

// Two steps on (w - 0)^2 from w = 1, so the first gradient is 2.
TEST(Optimizers, TakeTheStepsOfTheirDefinitions) {
  const auto adam = [](double decay) {
    const double first = 1 - 0.1 * decay - 0.1;
    const double mean = (0.5 * 0.5 * 2 + 0.5 * 2 * first) / (1 - 0.5 * 0.5);
    const double squares = (0.9 * 0.1 * 4 + 0.1 * 4 * first * first) / (1 - 0.9 * 0.9);
    return first * (1 - 0.1 * decay) - 0.1 * mean / std::sqrt(squares);
  };
  const std::pair<Optimizer, double> cases[] = {
      {Sgd{.rate = 0.1}, 0.8 - 0.1 * 1.6},
      {Momentum{.rate = 0.1, .momentum = 0.5}, 0.8 - 0.1 * (0.5 * 2 + 1.6)},
      {Adagrad{.rate = 0.1}, 0.9 - 0.1 * 1.8 / std::hypot(2, 1.8)},
      {Adam{.rate = 0.1, .beta1 = 0.5, .beta2 = 0.9}, adam(0)},
      {AdamW{.rate = 0.1, .beta1 = 0.5, .beta2 = 0.9, .weight_decay = 2}, adam(2)},
  };
  const Differentiated training = differentiate(distance_net(), {.losses = {"loss"}, .wrt = {"w"}});
  for (const auto& [optimizer, expected] : cases) {
    const Net step =
        std::visit([&](const auto& chosen) { return chosen.apply(training.net, training.gradients); }, optimizer);
    const Program program = compile(parse_net(to_text(step)), {});
    for (const bool compiled : {false, true}) {
      Workspace workspace;
      workspace.set({{"w", Tensor::scalar(1.0F)}, {"x", Tensor::zeros(DType::kFloat32, {1})}});
      for (int i = 0; i < 2; ++i) compiled ? program.run(workspace) : run(step, workspace);
      EXPECT_NEAR(workspace.tensor("w").item<double>(), expected, 1e-6) << "optimiser " << optimizer.index();
    }
  }
}

TEST(Optimizers, RefuseSettingsThatCannotWork) {
  const std::vector<Gradient> gradient{{"w", "g"}};
  EXPECT_TRUE(fails_with([&] { Sgd{.rate = -1}.apply({}, gradient); }, {"rate", "-1"}));
  EXPECT_TRUE(fails_with([&] { Adam{.beta2 = 1}.apply({}, gradient); }, {"beta2"}));
  EXPECT_TRUE(fails_with([&] { Sgd{}.apply({}, {{"w", "g"}, {"w", "g"}}); }, {"\"w\"", "twice"}));
}

TEST(Batches, EachSeedAndEpochHasItsOwnPermutation) {
  const std::vector<int64_t> order = shuffled_rows(50, 1, 1);
  EXPECT_TRUE(std::ranges::is_permutation(order, rows_in_order(50)));
  EXPECT_EQ(order, shuffled_rows(50, 1, 1));
  EXPECT_NE(order, shuffled_rows(50, 1, 2));
  EXPECT_NE(order, shuffled_rows(50, (uint64_t{1} << 32) + 1, 1));
}

TEST_F(Trainer, WeighsASmallerLastBatchByItsRows) {
  std::vector<int64_t> rows;
  TrainOptions options{.metrics = {"error"}, .optimizer = Sgd{.rate = 0}, .batch = 2, .epochs = 2};
  options.on_step = [&](const Progress& progress) {
    rows.push_back(progress.ends_epoch ? -progress.rows : progress.rows);
  };
  const TensorMap data = rows_of({1, 2, 4, 8, 16});
  const Progress result = train(distance_net(), workspace, data, options);
  EXPECT_EQ(rows, (std::vector<int64_t>{2, 4, -5, 7, 9, -10}));
  EXPECT_EQ(result.steps, 6);
  EXPECT_FALSE(workspace.has("x"));
  for (const Metrics& metrics : {result.metrics, evaluate(distance_net(), workspace, data, options)}) {
    EXPECT_EQ(metrics, (Metrics{{"loss", 341.0 / 5}, {"error", -31.0 / 5}}));
  }
}

TEST_F(Trainer, KeepsRowsTogetherAndRepeatsWithItsSeed) {
  Net net = distance_net();
  net.add("EQ", {"x", "twin"}, {"together"});
  TensorMap data = rows_of({1, 2, 3, 4, 5, 6, 7});
  data["twin"] = data["x"];
  const auto trained_with = [&](uint64_t seed) {
    workspace.set("w", Tensor::scalar(0.0F));
    const TrainOptions options{.metrics = {"together"}, .optimizer = Sgd{.rate = 0.2}, .batch = 2, .seed = seed};
    EXPECT_EQ(train(net, workspace, data, options).metrics.at("together"), 1);
    return w();
  };
  EXPECT_EQ(trained_with(1), trained_with(1));
  EXPECT_NE(trained_with(1), trained_with(2));
}

TEST_F(Trainer, CosineScheduleHalvesTheRateHalfWay) {
  const TrainOptions options{.optimizer = Sgd{.rate = 0.25}, .schedule = Schedule::kCosine, .epochs = 2};
  const Progress result = train(distance_net(), workspace, rows_of({8}), options);
  EXPECT_EQ(result.metrics.at("loss"), 16);  // Taken at w = 4, before the second update.
  EXPECT_NEAR(w(), 4 + 0.125 * 8, 1e-6);
}

TEST_F(Trainer, SumsSeveralLossesWithTheirSeeds) {
  TensorMap data = rows_of({1, 2});
  data["weight"] = Tensor::from<float>({2}, {10, 100});
  const TrainOptions options{.losses = {"loss", {"error", "weight"}}, .optimizer = Sgd{.rate = 1}};
  EXPECT_EQ(train(distance_net(), workspace, data, options).metrics.at("loss"), 2.5 - 210);
  EXPECT_EQ(w(), 3 - 110);
}

TEST_F(Trainer, EvaluatesWithoutDropoutAndChangesNothing) {
  Net net;
  net.add("Add", {"w", "one"}, {"w"});
  net.add_if("yes",
             [](Net& branch) { branch.add("Dropout", {"x"}, {"kept", "mask"}, {{"ratio", 0.5}, {"is_test", 0}}); });
  net.add("Mul", {"kept", "w"}, {"scaled"});
  net.add("AveragedLoss", {"scaled"}, {"loss"});
  workspace.set({{"one", Tensor::scalar(1.0F)}, {"yes", Tensor::scalar(true)}});
  EXPECT_EQ(evaluate(net, workspace, rows_of({1, 10, 100}), {.batch = 1}).at("loss"), 37);
  EXPECT_EQ(w(), 0);
}

TEST_F(Trainer, NamesWhatIsWrong) {
  const auto refuses = [&](const TensorMap& data, const TrainOptions& options,
                           std::initializer_list<std::string_view> words) {
    workspace.set("w", Tensor::scalar(0.0F));
    return fails_with([&] { train(distance_net(), workspace, data, options); }, words);
  };
  TensorMap uneven = rows_of({1, 2});
  uneven["y"] = Tensor::zeros(DType::kInt32, {3});
  EXPECT_TRUE(refuses(uneven, {}, {"\"y\" has 3 rows", "\"x\" has 2"}));
  EXPECT_TRUE(refuses(rows_of({}), {}, {"no rows"}));
  EXPECT_TRUE(refuses(rows_of({1}), {.batch = 0}, {"batch"}));
  EXPECT_TRUE(refuses(rows_of({1}), {.wrt = {"x"}}, {"\"x\" is data"}));
  EXPECT_TRUE(refuses(rows_of({1, 2}), {.losses = {"squares"}}, {"\"squares\"", "one number"}));
  EXPECT_TRUE(refuses(rows_of({NAN}), {}, {"NaN at step 1"}));
  EXPECT_TRUE(refuses(rows_of({1}), {.optimizer = Sgd{.rate = 1e30}, .epochs = 5}, {"infinite at step 2"}));
}

TEST(Parameters, StatisticsAndIntegersAreNotTrainedByDefault) {
  Net net;
  net.add_if("c", [](Net& branch) { branch.add("SpatialBN", {"x", "scale", "bias", "mean", "variance"}, {"y"}); });
  TensorMap parameters{{"count", Tensor::scalar(1)}};
  for (const char* name : {"scale", "bias", "mean", "variance"}) parameters[name] = Tensor::scalar(1.0F);
  EXPECT_EQ(trained_by_default(net, parameters), (std::vector<std::string>{"bias", "scale"}));
}

TEST(Parameters, AnInitNetRestoresThem) {
  const TensorMap parameters{{"matrix", Tensor::from<float>({1, 2}, {0.1F, -3})},
                             {"scalar", Tensor::scalar(2.0F)},
                             {"empty", Tensor::zeros(DType::kFloat32, {0, 2})},
                             {"wide", Tensor::scalar(0.1)}};
  Workspace workspace;
  run(parse_net(to_text(init_net(parameters))), workspace);
  for (const auto& [name, tensor] : parameters) EXPECT_EQ(workspace.tensor(name), tensor) << name;
}

}  // namespace
}  // namespace backflow
