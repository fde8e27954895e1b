// One step of training, as the trainer and the benchmark both take it.
#pragma once

#include <backflow/program.h>
#include <backflow/train.h>

#include <optional>
#include <span>

#include "exec/executable.h"
#include "train/batches.h"

namespace backflow {

/// The blobs that total_loss() and the metrics are read from.
std::vector<std::string> reported_blobs(const TrainOptions& options);

/// The sum of the losses in the workspace, each times its seed.
double total_loss(const Workspace& workspace, const std::vector<Loss>& losses);

double sum_of_elements(const Tensor& tensor);

/// "loss", and then each other metric once: the order of the values that a step reports.
std::vector<std::string> reported_values(const TrainOptions& options);

/// Those of `options.wrt` that the words of `options.no_decay` name.
std::vector<std::string> weights_without_decay(const Net& net, const Workspace& workspace, const TrainOptions& options);

/// The net with its backward pass for `options.wrt`, and without their initializers: a weight that two hold cannot be
/// updated in place.
Differentiated with_gradients(Net net, const Workspace& workspace, const TrainOptions& options);

/// Appends the steps of the optimiser. They read a StepRate. `options.no_decay` must hold exact names.
Net with_updates(Net net, const std::vector<Gradient>& gradients, const TrainOptions& options);

/// Appends a check that the losses are finite, which comes before any update. With `single`, one without a seed must
/// also be one number. Returns the blobs that a Gauges reads.
std::vector<std::string> append_checks(Net& net, const TrainOptions& options, bool single);

/// The blobs that batches are fed to. No plan may rely on their values, or a resumed run could round otherwise.
std::vector<std::string> fed_blobs(const TensorMap& data);

/// Runs step number `step`, counted from 0. Throws an error of the kind kNotFinite if one of the checks above fails.
void run_checked(const Executable& program, Workspace& workspace, int64_t step);

/// The loss and the metrics that a step has left in a workspace.
class Gauges {
 public:
  Gauges(Workspace& workspace, const TrainOptions& options);

  double loss() const;
  /// Adds `weight` times each of the reported_values(), whose loss is the sum of so many `runs`.
  void add_to(std::span<double> values, double weight, int64_t runs = 1) const;

 private:
  std::vector<const Blob*> losses_, metrics_;
};

/// The rate of each step. Unless it is constant, it is kept in the workspace.
class StepRate {
 public:
  StepRate(Workspace& workspace, const TrainOptions& options, int64_t steps);

  void go_to(int64_t step);
  double value() const { return value_; }

 private:
  const TrainOptions& options_;
  int64_t steps_;
  std::function<double(int64_t)> scheduled_;
  double base_, value_;
  std::optional<FedBlob> blob_;
};

/// Forward pass, backward pass and update of `options.wrt`, compiled as one program.
class TrainingStep {
 public:
  /// `steps` is the length of the run, which the schedule spans. The workspace and the options must outlive the step.
  /// Batches of `data` will be fed.
  TrainingStep(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options, int64_t steps,
               bool single_losses);

  /// If it throws, the workspace is as it was.
  void run(int64_t step) {
    rate_.go_to(step);
    run_checked(program_, workspace_, step);
  }
  /// Taken before the update.
  const Gauges& gauges() const { return gauges_; }
  double rate() const { return rate_.value(); }
  /// Without initializers.
  const Differentiated& training() const { return training_; }
  void release_memory() const { program_.release_memory(); }

 private:
  Workspace& workspace_;
  Differentiated training_;
  Executable program_;
  Gauges gauges_;
  StepRate rate_;
};

}  // namespace backflow
