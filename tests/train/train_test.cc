#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include <unistd.h>

#include <cmath>

#include "data/formats.h"
#include "runtime/access.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"
#include "train/batches.h"
#include "train/model.h"

namespace backflow {
namespace {

using test::fails_with;
using test::floats;
using test::is_close;
using test::random_tensor;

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

TEST_F(Trainer, FollowsEachSchedule) {
  Net net;
  net.add("Sub", {"x", "w"}, {"loss"});  // Each step adds its rate to w.
  const auto rates = [&](TrainOptions options) {
    std::vector<float> steps;
    options.optimizer = Sgd{.rate = 1};
    options.epochs = 4;
    options.on_step = [&](const Progress&) {
      steps.push_back(static_cast<float>(w()));
      workspace.set("w", Tensor::scalar(0.0F));
    };
    train(net, workspace, rows_of({0}), options);
    return floats({4}, steps);
  };
  EXPECT_TRUE(is_close(rates({.schedule = Schedule::kLinear}), floats({4}, {1, 0.75, 0.5, 0.25})));
  EXPECT_TRUE(is_close(rates({.schedule = Schedule::kStep}), floats({4}, {1, 1, 0.1F, 0.01F})));
  EXPECT_TRUE(is_close(rates({.schedule = Schedule::kCosine, .warmup = 2}), floats({4}, {0.5, 1, 1, 0.5})));
  const auto own = [](int64_t step, int64_t steps) { return static_cast<double>(steps - 2 * step); };
  EXPECT_TRUE(fails_with([&] { rates({.rate_factor = own}); }, {"step 4", "-2"}));
}

TEST_F(Trainer, TrainsInitializers) {
  Net net = distance_net();
  net.initializers["w"] = Tensor::scalar(2.0F);
  workspace.erase("w");
  train(net, workspace, rows_of({6}), {.optimizer = Sgd{.rate = 0.25}});
  EXPECT_EQ(w(), 4);
  EXPECT_EQ(net.initializers["w"].item<float>(), 2);
}

TEST_F(Trainer, KeepsTheStatisticsOfFrozenLayers) {
  Net net = distance_net();
  net.add("SpatialBN", {"image", "scale", "bias", "mean", "variance"}, {"x", "mean", "variance", "m", "v"},
          {{"is_test", 0}, {"momentum", 0.5}});
  std::rotate(net.operators.begin(), net.operators.end() - 1, net.operators.end());
  const TensorMap data{{"image", floats({2, 1, 1, 2}, {2, 4, 6, 8})}};
  const auto mean_after = [&](const TrainOptions& options) {
    for (const char* name : {"scale", "bias", "mean", "variance"}) workspace.set(name, floats({1}, {1}));
    train(net, workspace, data, options);
    return workspace.tensor("mean").item<float>();
  };
  EXPECT_EQ(mean_after({.wrt = {"w"}}), 1);
  EXPECT_EQ(mean_after({}), 3);
  EXPECT_EQ(mean_after({.per_example = true}), 1);
}

TEST_F(Trainer, AveragesTheGradientsOfRowsThatTakeTheirOwnBranches) {
  Net net;
  net.add("GT", {"x", "limit"}, {"large"});
  net.add_if(
      "large", [](Net& branch) { branch.add("Mul", {"x", "w"}, {"loss"}); },
      [](Net& branch) { branch.add("Mul", {"x", "v"}, {"loss"}); });
  for (const int threads : {1, 2}) {
    workspace.set({{"w", Tensor::scalar(1.0F)}, {"v", Tensor::scalar(2.0F)}, {"limit", Tensor::scalar(5.0F)}});
    const TrainOptions options{
        .wrt = {"w", "v"}, .metrics = {"large"}, .optimizer = Sgd{.rate = 1}, .per_example = true, .threads = threads};
    const Progress result = train(net, workspace, rows_of({1, 8, 3, 16}), options);
    EXPECT_EQ(result.metrics, (Metrics{{"loss", (2 + 8 + 6 + 16) / 4}, {"large", 0.5}}));
    EXPECT_EQ(w(), 1 - (8 + 16) / 4);
    EXPECT_EQ(workspace.tensor("v").item<float>(), 2 - (1 + 3) / 4);
  }
}

TEST_F(Trainer, RowByRowReachesTheWeightsOfWholeBatches) {
  TensorMap data = rows_of({1, 2, 3, 4, 5, 6, 7});
  data["weight"] = random_tensor({7}, 1);
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    for (auto& [name, tensor] : data) tensor = tensor.cast(dtype);
    const auto trained = [&](bool per_example) {
      Workspace own;
      own.set("w", Tensor::zeros(dtype, {}));
      const TrainOptions options{.losses = {"loss", {"error", "weight"}},
                                 .optimizer = Momentum{.rate = 0.1},
                                 .schedule = Schedule::kLinear,
                                 .batch = 3,
                                 .epochs = 2,
                                 .per_example = per_example};
      const double loss = train(distance_net(), own, data, options).metrics.at("loss");
      return Tensor::from<double>({2}, {own.tensor("w").item<double>(), loss});
    };
    EXPECT_TRUE(is_close(trained(true), trained(false)));
  }
}

TEST_F(Trainer, GivesEachRowAndStepItsOwnDropout) {
  Net net;
  net.add("Dropout", {"x"}, {"kept", "mask"}, {{"ratio", 0.5}, {"is_test", 0}});
  net.add("Add", {"kept", "w"}, {"loss"});
  std::vector<double> losses;
  TrainOptions options{.optimizer = Sgd{.rate = 0}, .epochs = 4, .per_example = true};
  options.on_step = [&](const Progress& progress) { losses.push_back(progress.metrics.at("loss")); };
  train(net, workspace, rows_of(std::vector<float>(64, 1)), options);
  for (const double loss : losses) EXPECT_NEAR(loss, 1, 0.5);  // With one draw for all rows it would be 0 or 2.
  EXPECT_LT(std::ranges::count(losses, losses[0]), 4);
}

TEST_F(Trainer, NamesTheOperatorThatSpoiltTheLossAndKeepsTheWeights) {
  const Net net = parse_net(R"(op { type: "Log" input: "zero" output: "harmless" }
                               op { type: "Exp" input: "harmless" output: "none" }
                               op { type: "Sub" input: ["x", "w"] output: "left" }
                               op { type: "Log" input: "left" output: "log" }
                               op { type: "Add" input: ["log", "none"] output: "loss" })");
  for (const bool per_example : {false, true}) {
    workspace.set({{"w", Tensor::scalar(0.0F)}, {"zero", Tensor::scalar(0.0F)}});
    const TrainOptions options{.wrt = {"w"}, .optimizer = Sgd{.rate = 4}, .epochs = 5, .per_example = per_example};
    EXPECT_TRUE(
        fails_with([&] { train(net, workspace, rows_of({1}), options); }, {"NaN at step 2", "Log \"log\" (line 4)"}));
    EXPECT_EQ(w(), 4);
  }
}

// The loss is finite where w reaches x, but the gradient of the root is not.
TEST_F(Trainer, FindsTheStepWhoseGradientSpoiltTheWeights) {
  const Net net = parse_net(R"(op { type: "Sub" input: ["x", "w"] output: "left" }
                               op { type: "Sqr" input: "left" output: "square" }
                               op { type: "Sqrt" input: "square" output: "loss" name: "distance" })");
  for (const auto& [epochs, per_example] : {std::pair(9, false), {20, false}, {20, true}}) {
    workspace.set("w", Tensor::scalar(0.0F));
    const TrainOptions options{.optimizer = Sgd{.rate = 0.125}, .epochs = epochs, .per_example = per_example};
    EXPECT_TRUE(fails_with([&] { train(net, workspace, rows_of({1}), options); },
                           {"\"w\"", "step 9", "\"distance\" (line 3)", "backward"}));
    EXPECT_EQ(w(), 1);
  }
}

TEST_F(Trainer, LogsMeansWithNamesThatStayText) {
  const test::Scratch scratch;
  const std::string name = "=a,\"<b>\"\n";
  Net net = distance_net();
  net.add("Copy", {"x"}, {name});
  TrainOptions options{.metrics = {name}, .optimizer = Sgd{.rate = 0.25}, .epochs = 3, .log_every = 2};
  options.logs = {scratch.path("log.csv"), scratch.path("log.svg")};
  train(net, workspace, rows_of({8}), options);
  const std::string table = read_file(options.logs[0]);
  for (const char* part :
       {"step,epoch,seconds,rate,loss,\"'=a,\"\"<b>\"\"\\x0a\"\n2,2,", ",0.25,40,8\n3,3,", ",0.25,4,8\n"}) {
    EXPECT_NE(table.find(part), std::string::npos) << table;
  }
  EXPECT_NE(read_file(options.logs[1]).find(">=a,\"&#60;b&#62;\"\\x0a</text>"), std::string::npos);
}

TEST(LargeData, IsMappedAndNotRead) {
  const test::Scratch scratch;
  const Shape shape{1 << 20, 1 << 15};  // 128 GiB, nearly all of it a hole in the file
  const std::string header = data::npy_header(detail::Access::layout(DType::kFloat32, shape));
  const std::string path = scratch.write("x.npy", header + std::string(data::bytes_of(floats({2}, {3, 4}))));
  ASSERT_EQ(::truncate(path.c_str(), static_cast<off_t>(header.size()) + 4 * shape.size()), 0);
  const Tensor rows = take_rows(load_tensor(path), std::vector<int64_t>{shape[0] - 1, 0});
  EXPECT_EQ(rows.data<float>()[shape[1] - 1], 0);
  EXPECT_EQ(rows.data<float>()[shape[1] + 1], 4);
  ASSERT_EQ(::truncate(path.c_str(), off_t{1} << 27), 0);
  EXPECT_TRUE(fails_with([&] { load_tensor(path); }, {"x.npy"}));
}

// A sanitizer holds on to freed memory, and a build for debugging would take a minute.
#ifdef NDEBUG
TEST_F(Trainer, AMillionStepsLeaveMemoryFlat) {
  const auto resident_bytes = [] {
    const std::string pages = read_file("/proc/self/statm");
    return std::stoll(pages.substr(pages.find(' '))) * ::sysconf(_SC_PAGESIZE);
  };
  Net net = distance_net();
  net.add("AveragedLoss", {"x"}, {"x"});  // An input that is overwritten must not pile up either.
  int64_t early = 0;
  int64_t late = 0;
  TrainOptions options{.optimizer = Sgd{}, .schedule = Schedule::kCosine, .batch = 2, .epochs = 1000};
  options.on_step = [&](const Progress& progress) {
    if (progress.step == 10'000) early = resident_bytes();
    if (progress.step == 1'000'000) late = resident_bytes();
  };
  train(net, workspace, {{"x", random_tensor({1999}, 1)}}, options);
  EXPECT_GT(late, 0);
  EXPECT_LT(late - early, 1 << 20);
}
#endif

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
  EXPECT_EQ(w(), 0);
  EXPECT_TRUE(refuses({{"x", uneven["y"]}, {"y", uneven["y"]}}, {}, {"nothing reads the data \"y\"", "--criterion"}));
  EXPECT_TRUE(refuses(rows_of({1}), {.logs = {"log.txt"}}, {"log.txt", ".csv"}));
  EXPECT_TRUE(refuses(rows_of({NAN}), {}, {"NaN at step 1", "\"x\" holds NaN"}));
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
