#include <backflow/train.h>

#include <chrono>

#include "controlflow/dataflow.h"
#include "runtime/fail.h"
#include "train/batches.h"
#include "train/model.h"
#include "train/step.h"

namespace backflow {
namespace {

// Running means of the loss and the metrics, in which each batch counts by its rows.
class Means {
 public:
  explicit Means(const TrainOptions& options) : options_(options) {
    for (const std::string& name : options.metrics) {
      if (name != "loss") sums_[name] = 0;
    }
  }

  void add(const Workspace& workspace, double loss, size_t rows) {
    if (rows_ == 0) check_losses(workspace);
    const auto weight = static_cast<double>(rows);
    rows_ += weight;
    loss_sum_ += loss * weight;
    for (auto& [name, sum] : sums_) {
      const Tensor& metric = workspace.tensor(name);
      sum += sum_of_elements(metric) / static_cast<double>(metric.size()) * weight;
    }
  }

  void store(Metrics& metrics) const {
    metrics["loss"] = loss_sum_ / rows_;
    for (const auto& [name, sum] : sums_) metrics[name] = sum / rows_;
  }

 private:
  // A loss for each row would be summed, and would make the size of a step depend on that of the batch.
  void check_losses(const Workspace& workspace) const {
    for (const Loss& loss : options_.losses) {
      const Tensor& value = workspace.tensor(loss.blob);
      if (loss.seed.empty() && value.size() != 1) {
        fail("the loss {} is {}, but must be one number. AveragedLoss gives the mean of a loss for each row.",
             quote(loss.blob), describe(value));
      }
    }
  }

  const TrainOptions& options_;
  Metrics sums_;
  double loss_sum_ = 0;
  double rows_ = 0;
};

// Puts batches into a workspace, and takes the last one out again so that nothing mistakes it for an input.
class Feeder {
 public:
  Feeder(Workspace& workspace, const TensorMap& data, int64_t batch)
      : workspace_(workspace), data_(data), rows_(count_rows(data)), batch_(std::min(batch, rows_)) {
    if (batch < 1) fail("a batch needs at least one row, not {}", batch);
  }
  Feeder(const Feeder&) = delete;
  Feeder& operator=(const Feeder&) = delete;
  ~Feeder() {
    for (const auto& [name, tensor] : data_) workspace_.erase(name);
  }

  int64_t rows() const { return rows_; }
  int64_t batches() const { return (rows_ + batch_ - 1) / batch_; }

  /// Feeds batch `index` of the rows in that order. Returns how many rows it has.
  size_t feed(std::span<const int64_t> order, int64_t index) {
    const auto rows = order.subspan(index * batch_, std::min(batch_, rows_ - index * batch_));
    for (const auto& [name, tensor] : data_) workspace_.set(name, take_rows(tensor, rows));
    return rows.size();
  }

 private:
  Workspace& workspace_;
  const TensorMap& data_;
  int64_t rows_;
  int64_t batch_;
};

TrainOptions with_weights_named(TrainOptions options, const Net& net, const Workspace& workspace,
                                const TensorMap& data) {
  for (const std::string& name : options.wrt) {
    if (data.contains(name)) fail("{} is data, so it cannot also be trained", quote(name));
  }
  if (!options.wrt.empty()) return options;
  validate(net);
  TensorMap parameters;
  for (const std::string& name : free_inputs(net)) {
    const Blob* blob = workspace.find(name);
    if (blob != nullptr && blob->is_tensor() && !data.contains(name)) parameters[name] = blob->tensor();
  }
  for (const Loss& loss : options.losses) parameters.erase(loss.seed);
  options.wrt = trained_by_default(net, parameters);
  return options;
}

}  // namespace

Progress train(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  Feeder feeder(workspace, data, options.batch);
  Progress progress;
  if (options.epochs < 1 || __builtin_mul_overflow(options.epochs, feeder.batches(), &progress.steps)) {
    fail("cannot train for {} epochs", options.epochs);
  }
  const TrainOptions complete = with_weights_named(options, net, workspace, data);
  TrainingStep step(std::move(net), workspace, complete, progress.steps);
  // The weights may have been drawn from the sequence of the seed itself.
  seed_random(workspace, ~options.seed);

  while (progress.epoch < options.epochs) {
    const std::vector<int64_t> order = shuffled_rows(feeder.rows(), options.seed, ++progress.epoch);
    Means means(options);
    for (int64_t batch = 0; batch < feeder.batches(); ++batch) {
      const size_t rows = feeder.feed(order, batch);
      means.add(workspace, step.run(), rows);
      means.store(progress.metrics);
      ++progress.step;
      progress.rows += static_cast<int64_t>(rows);
      progress.ends_epoch = batch + 1 == feeder.batches();
      progress.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (options.on_step) options.on_step(progress);
    }
  }
  return progress;
}

}  // namespace backflow
