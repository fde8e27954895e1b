// One step of training, as the trainer and the benchmark both take it.
#pragma once

#include <backflow/program.h>
#include <backflow/train.h>

namespace backflow {

/// The blobs that total_loss() and the metrics are read from.
std::vector<std::string> reported_blobs(const TrainOptions& options);

/// The sum of the losses in the workspace, each times its seed.
double total_loss(const Workspace& workspace, const std::vector<Loss>& losses);

double sum_of_elements(const Tensor& tensor);

/// Forward pass, backward pass and update of `options.wrt`, compiled as one program.
class TrainingStep {
 public:
  /// `steps` is the length of the run, which the schedule spans. The workspace must outlive the step.
  TrainingStep(Net net, Workspace& workspace, const TrainOptions& options, int64_t steps);

  /// Returns the loss before the update. Throws if it is not finite.
  double run();

 private:
  Workspace& workspace_;
  Program program_;
  std::vector<Loss> losses_;
  Schedule schedule_;
  double rate_;
  int64_t steps_;
  int64_t done_ = 0;
  const Blob* only_loss_ = nullptr;  // Spares the usual case a look-up in every step.
};

}  // namespace backflow
