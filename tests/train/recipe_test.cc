// Ignored labels, micro-batches, weights without decay, and the held-out curve.
#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cmath>
#include <thread>

#include "runtime/buffer_pool.h"
#include "runtime/file.h"
#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

constexpr int64_t kSkip = -100;

// Rows have unequal numbers of ignored labels, and two have no other.
TensorMap tagged_rows() {
  const std::vector<int64_t> labels{1, kSkip, kSkip, kSkip, 2, 0, kSkip, kSkip, 0, 1, kSkip, 2, 2, 2};
  return {{"x", random_tensor({7, 2, 4}, 1)}, {"label", Tensor::from({7, 2}, labels)}};
}

TensorMap tagger_weights() { return {{"w", random_tensor({4, 3}, 2)}, {"b", random_tensor({3}, 3)}}; }

// Scores of [rows, 2, 3], with the criterion or with a loss of its own that also weighs the classes.
Net tagger(bool has_own_loss) {
  Text nodes = node("MatMul", "x w", "h") + node("Add", "h b", "y");
  if (has_own_loss) {
    nodes += node("Transpose", "y", "t", attribute("perm", "ints: [0, 2, 1]")) +
             node("SoftmaxCrossEntropyLoss", "t label classes", "mean", attribute("ignore_index", "i: -100")) +
             node("Cast", "mean", "wide", attribute("to", "i: 1")) + node("Identity", "wide", "loss");
  }
  Net net = load_model(has_own_loss ? graph("x w b label classes", nodes, "loss") : graph("x w b", nodes, "y"));
  net.initializers = tagger_weights();
  if (!has_own_loss) return with_criterion(net, Criterion::kCrossEntropy, "label");
  net.initializers["classes"] = floats({3}, {0.5, 1, 3});
  return net;
}

// The loss and accuracy of tagger_weights() on tagged_rows(), by arithmetic.
std::pair<double, double> tagger_by_hand(const std::array<double, 3>& class_weights) {
  const std::vector<double> x = tagged_rows().at("x").to_vector<double>();
  const std::vector<int64_t> labels = tagged_rows().at("label").to_vector<int64_t>();
  const std::vector<double> w = tagger_weights().at("w").to_vector<double>();
  double loss = 0, right = 0, total = 0;
  for (size_t token = 0; token < labels.size(); ++token) {
    if (labels[token] == kSkip) continue;
    std::vector<double> scores = tagger_weights().at("b").to_vector<double>();
    for (size_t i = 0; i < w.size(); ++i) scores[i % 3] += x[token * 4 + i / 3] * w[i];
    const double weight = class_weights.at(labels[token]);
    loss +=
        weight * (std::log(std::exp(scores[0]) + std::exp(scores[1]) + std::exp(scores[2])) - scores[labels[token]]);
    right += std::ranges::max(scores) == scores[labels[token]] ? weight : 0;
    total += weight;
  }
  return {loss / total, right / total};
}

struct Tuned {
  Tensor w, b;
  Metrics metrics;
};

Tuned tuned(const Net& net, const TrainOptions& options, const TensorMap& data = tagged_rows()) {
  Workspace workspace;
  const Progress progress = train(net, workspace, data, options);
  return {workspace.tensor("w"), workspace.tensor("b"), progress.metrics};
}

void expect_same_run(const Tuned& actual, const Tuned& expected) {
  EXPECT_TRUE(is_close(actual.w, expected.w));
  EXPECT_TRUE(is_close(actual.b, expected.b));
  for (const auto& [name, value] : expected.metrics) EXPECT_NEAR(actual.metrics.at(name), value, 1e-5) << name;
}

TEST(IgnoredLabels, CountForNothingHoweverTheRowsAreBatched) {
  const auto [loss, accuracy] = tagger_by_hand({1, 1, 1});
  for (const int64_t batch : {1, 3, 7}) {
    for (const bool per_example : {false, true}) {
      TrainOptions options{.optimizer = Sgd{.rate = 0}, .batch = batch, .per_example = per_example};
      EXPECT_NEAR(evaluate(tagger(true), Workspace(), tagged_rows(), options).at("loss"),
                  tagger_by_hand({0.5, 1, 3}).first, 1e-5);
      options.metrics = {"accuracy"};
      for (const Metrics& metrics :
           {evaluate(tagger(false), Workspace(), tagged_rows(), options), tuned(tagger(false), options).metrics}) {
        EXPECT_NEAR(metrics.at("loss"), loss, 1e-5);
        EXPECT_NEAR(metrics.at("accuracy"), accuracy, 1e-6);
      }
    }
  }
}

TEST(IgnoredLabels, GiveNoGradient) {
  TensorMap inputs = tagged_rows();
  inputs.merge(tagger_weights());
  EXPECT_TRUE(gradients_hold(tagger(false), inputs, {.losses = {"loss"}, .wrt = {"w", "x"}}, 2));
}

TEST(IgnoredLabels, ThatAreAllThereIsLeaveTheWeightsAndGiveNoMean) {
  const TensorMap data{{"x", random_tensor({4, 2, 4}, 1)}, {"label", Tensor::full(DType::kInt32, {4, 2}, kSkip)}};
  for (const int64_t micro_batch : {0, 2}) {
    const Tuned run = tuned(tagger(false), {.optimizer = Sgd{}, .micro_batch = micro_batch}, data);
    EXPECT_EQ(run.w, tagger_weights().at("w"));
    EXPECT_TRUE(std::isnan(run.metrics.at("loss")));
  }
  EXPECT_TRUE(std::isnan(evaluate(tagger(false), Workspace(), data, {}).at("loss")));
}

TEST(IgnoredLabels, AreNoOtherNegativeNumber) {
  const TensorMap data{{"x", random_tensor({1, 2, 4}, 1)}, {"label", Tensor::full(DType::kInt64, {1, 2}, -1)}};
  EXPECT_TRUE(fails_with([&] { evaluate(tagger(false), Workspace(), data, {}); }, {"-1 is out of range"}));
}

TEST(MicroBatches, TakeTheStepOfTheWholeBatch) {
  for (const bool has_own_loss : {false, true}) {
    const Net net = tagger(has_own_loss);
    for (const UpdateOptions& update : {UpdateOptions(), UpdateOptions{.clip_value = 0.1, .clip_norm = 0.2}}) {
      TrainOptions options{.optimizer = Momentum{.rate = 0.5}, .update = update, .batch = 7, .epochs = 3};
      if (!has_own_loss) options.metrics = {"accuracy"};
      const Tuned whole = tuned(net, options);
      EXPECT_FALSE(is_close(whole.w, tagger_weights().at("w"), 0.01));
      for (const int64_t rows : {1, 3}) {
        options.micro_batch = rows;
        options.recompute = rows == 3;
        expect_same_run(tuned(net, options), whole);
      }
      options.recompute = false;
      options.per_example = true;
      options.micro_batch = 5;
      expect_same_run(tuned(net, options), whole);
    }
  }
}

TEST(MicroBatches, AlsoInSeveralProcesses) {
  std::barrier meeting(2);
  std::array<Tensor, 2> offered;
  std::array<Tuned, 2> runs;
  const TrainOptions alone{.optimizer = Sgd{.rate = 0.5}, .batch = 7, .epochs = 2, .threads = 1};
  const auto work = [&](int rank) {
    const auto sum = [&](Tensor& mine) {
      offered[rank] = mine.cast(DType::kFloat64);
      meeting.arrive_and_wait();
      std::vector<double> total = offered[0].to_vector<double>();
      std::ranges::transform(total, offered[1].values<double>(), total.begin(), std::plus());
      meeting.arrive_and_wait();
      mine = Tensor::from(mine.shape(), total).cast(mine.dtype());
    };
    TrainOptions options = alone;
    options.peers = {rank, 2, sum};
    options.micro_batch = 2;
    runs[rank] = tuned(tagger(false), options);
  };
  std::thread second(work, 1);
  work(0);
  second.join();
  for (const Tuned& run : runs) expect_same_run(run, tuned(tagger(false), alone));
}

TEST(MicroBatches, AreTimedAsTheyAreTrained) {
  const Scratch scratch;
  save_tensors(tagged_rows(), scratch.path("batch.npz"));
  TensorMap stacked = tagged_rows();
  stacked["x"] = stacked["x"].reshaped({7, 1, 2, 4});
  stacked["label"] = stacked["label"].reshaped({7, 1, 2});
  save_tensors(stacked, scratch.path("rows.npz"));
  for (const bool is_mapped : {false, true}) {
    const auto losses = [&](int64_t micro_batch) {
      LoadedModel::Options options{.archives = {scratch.path(is_mapped ? "rows.npz" : "batch.npz")},
                                   .recompute = true,
                                   .training = {.optimizer = Sgd{.rate = 0.2}, .micro_batch = micro_batch}};
      if (is_mapped) options.map = {"x", "label"};
      return Tensor::from({3}, LoadedModel(tagger(false), options).bench(3).first_losses);
    };
    EXPECT_TRUE(is_close(losses(3), losses(0)));
  }
}

TEST(NoDecay, LeavesOutTheWeightsThatItNames) {
  const TensorMap data{{"x", random_tensor({1, 2, 4}, 1)}, {"label", Tensor::full(DType::kInt64, {1, 2}, kSkip)}};
  for (const Optimizer& optimizer : {Optimizer(AdamW{.rate = 0.5, .weight_decay = 1}), Optimizer(Sgd{0.5, 1})}) {
    const Tuned run = tuned(tagger(false), {.optimizer = optimizer, .no_decay = {"b*"}}, data);
    EXPECT_EQ(run.b, tagger_weights().at("b"));
    EXPECT_TRUE(is_close(run.w, (Array(tagger_weights().at("w")) * 0.5).tensor()));
  }
  EXPECT_TRUE(fails_with([] { tuned(tagger(false), {.no_decay = {"bias"}}); }, {"matches \"bias\""}));
}

TEST(NoDecay, AlsoInAnUpdater) {
  const Parameter weight("head.weight", Tensor::scalar(2.0F)), bias("head.bias", Tensor::scalar(2.0F));
  nn::Updater update({weight, bias}, Sgd{0.5, 1}, {.no_decay = {"*.bias"}});
  update(grad([&] { return (weight + bias) * 0.0; }, std::vector{weight, bias})());
  EXPECT_EQ(weight.tensor().item<float>(), 1);
  EXPECT_EQ(bias.tensor().item<float>(), 2);
}

TEST(HeldOutRows, AreMeasuredAfterEachEpochAndOutliveAStop) {
  const Scratch scratch;
  std::vector<double> seen;
  std::vector<std::string> notices;
  TrainOptions options{.optimizer = Adam{.rate = 0.1},
                       .batch = 4,
                       .epochs = 3,
                       .on_notice = [&](const std::string& text) { notices.push_back(text); },
                       .checkpoints = {.folder = scratch.path("run"), .resume = true},
                       .logs = {scratch.path("log.csv"), scratch.path("log.svg")},
                       .test = tagged_rows(),
                       .on_test = [&](const Progress&, const Metrics& test) { seen.push_back(test.at("loss")); }};
  options.on_step = [](const Progress& progress) {
    if (progress.step == 4) throw Cancelled();
  };
  EXPECT_THROW(tuned(tagger(false), options), Cancelled);
  options.on_step = nullptr;
  options.micro_batch = 2;
  options.optimizer = Adam{.rate = 0.1, .beta2 = 0.95};
  const Tuned run = tuned(tagger(false), options);

  ASSERT_EQ(seen.size(), 3);
  Workspace workspace;
  workspace.set({{"w", run.w}, {"b", run.b}});
  EXPECT_NEAR(seen[2], evaluate(tagger(false), workspace, tagged_rows(), {}).at("loss"), 1e-6);
  const std::vector<std::string> column = load_table(scratch.path("log.csv")).text("test loss");
  ASSERT_EQ(column.size(), 6);
  for (size_t epoch = 0; epoch < 3; ++epoch) {
    EXPECT_EQ(column[2 * epoch], "");
    EXPECT_NEAR(std::stod(column[2 * epoch + 1]), seen[epoch], 1e-6);
  }
  EXPECT_NE(read_file(scratch.path("log.svg")).find("held out"), std::string::npos);
  EXPECT_EQ(std::ranges::count(notices, R"(the micro-batch was "0", and is now "2")"), 1);
  EXPECT_EQ(std::ranges::count(notices, R"(the pair of betas was "0.9,0.999", and is now "0.9,0.95")"), 1);
}

TEST(HeldOutRows, WithALateFaultDoNotCostTheTraining) {
  std::string warning;
  const TensorMap test{{"x", random_tensor({2, 2, 4}, 1)},
                       {"label", Tensor::from({2, 2}, std::vector<int64_t>{0, 1, 2, 3})}};
  const Tuned run = tuned(tagger(false), {.batch = 1,
                                          .epochs = 2,
                                          .on_warning = [&](const std::string& text) { warning += text; },
                                          .test = test,
                                          .on_test = [](const Progress&, const Metrics&) { FAIL(); }});
  EXPECT_NE(warning.find("3 is out of range"), std::string::npos);
  expect_same_run(run, tuned(tagger(false), {.batch = 1, .epochs = 2}));
}

// The weight is too large for the copy that explains a NaN, and everything else is small.
TEST(TrainingMemory, IsTheWeightsAndForMicroBatchesOneSetOfGradients) {
  constexpr int64_t kWidth = 3072, kBytes = kWidth * kWidth * 4;
  for (const int64_t micro_batch : {0, 1}) {
    const int64_t before = bytes_held();
    Net net;
    net.initializers["table"] = Tensor::zeros(DType::kFloat32, {kWidth, kWidth});
    net.add("Gather", {"table", "row"}, {"y"});
    int64_t most = 0;
    const auto note = [&](const Progress&) { most = std::max(most, bytes_held() - before); };
    LoadedModel model(std::move(net), {.criterion = Criterion::kCrossEntropy,
                                       .target = "label",
                                       .training = {.optimizer = Sgd{},
                                                    .update = {.clip_norm = 1},
                                                    .epochs = 2,
                                                    .on_step = note,
                                                    .micro_batch = micro_batch}});
    model.train({.rows = {{"row", ints({0, 1})}, {"label", ints({1, 2})}}});
    EXPECT_LT(most, (1 + micro_batch) * kBytes + kBytes / 2);
    EXPECT_EQ(model.net().initializers.at("table").bytes(), model.parameters().at("table").bytes());
  }
}

}  // namespace
}  // namespace backflow::test
