// Optimisers, and the trainer.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include <backflow/error.h>
#include <backflow/gradient.h>
#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

/// What every optimiser can do around its step.
struct UpdateOptions {
  double clip_value = 0;  ///< If not 0, each element of a gradient is first brought within this of zero.
  double clip_norm = 0;   ///< If not 0, all gradients are then scaled down so that their joint norm is at most this.
  /// Tables in which a row without a gradient keeps its weights and its state. A step then costs only the rows that it
  /// uses, but with momentum, Adam or weight decay this is another algorithm.
  std::vector<std::string> lazy;
  std::string rate_blob;  ///< If given, each step takes its rate from this float scalar, which the caller sets.
};

// An optimiser's apply() appends operators that update, in place, each blob that has a gradient. Its state starts at
// zero and lives in the workspace, under names that begin with "backflow/optimizer/". Except in AdamW, `weight_decay`
// times the weight is added to the clipped gradient. A weight that a run did not use, as in a branch that was not
// taken, is skipped with its state and its count of steps, unless operators of yours have changed its gradient.

struct Sgd {
  Net apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options = {}) const;

  double rate = 0.01;
  double weight_decay = 0;
};

struct Momentum {
  Net apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options = {}) const;

  double rate = 0.01;
  double momentum = 0.9;
  double weight_decay = 0;
};

struct Adagrad {
  Net apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options = {}) const;

  double rate = 0.01;
  double epsilon = 1e-10;
  double weight_decay = 0;
};

struct Adam {
  Net apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options = {}) const;

  double rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
};

/// Adam, with each weight also shrunk by `rate * weight_decay` of itself at every step.
struct AdamW {
  Net apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options = {}) const;

  double rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

using Optimizer = std::variant<Sgd, Momentum, Adagrad, Adam, AdamW>;

/// How the rate changes over a run.
enum class Schedule : uint8_t {
  kConstant,
  kCosine,  ///< falls from the optimiser's rate towards zero, along half a cosine
  kLinear,  ///< the same, along a straight line
  kStep,    ///< falls to a tenth half way, and to a hundredth for the last quarter
};

/// The factor for the rate, given how many of a run's `steps` are done. It rises evenly for the first `warmup` of them,
/// and the schedule spans the rest. Beyond the run it stays where that ends.
std::function<double(int64_t step)> rate_schedule(Schedule schedule, int64_t steps, int64_t warmup = 0);

/// Means over rows: the total loss under "loss", and each metric under its blob's name. A cross-entropy and its
/// accuracy are means over the labels that are not ignored, and NaN if there are none.
using Metrics = std::map<std::string, double, std::less<>>;

struct Progress {
  int64_t step = 0;   ///< How many steps are done.
  int64_t steps = 0;  ///< How many the whole run has.
  int64_t epoch = 0;  ///< Counted from 1.
  int64_t rows = 0;   ///< How many rows have been trained on, over all epochs.
  bool ends_epoch = false;
  double seconds = 0;
  Metrics metrics;  ///< Of this epoch so far. Each batch is measured before its update.
};

/// A folder that holds the last two checkpoints of one run.
struct Checkpoints {
  std::string folder;   ///< Empty for none.
  int64_t every = 0;    ///< In steps; 0 for once a minute. One is also written when the run ends or is cancelled.
  bool resume = false;  ///< Carries on from the newest, if there is one. Otherwise the folder must hold none.
};

/// Processes that train together, each on its share of every batch. All call train() with the same net, data and
/// options, and only the first writes files.
struct Peers {
  int rank = 0;
  int count = 1;
  /// Replaces a float32, float64 or uint8 tensor by its sum over all processes, as MPI_Allreduce does.
  std::function<void(Tensor&)> sum;
};

struct TrainOptions {
  std::vector<Loss> losses = {"loss"};  ///< Each is a mean over its batch: one number, unless it has a seed.
  /// The blobs to update. By default, the workspace's float tensors that the net reads, other than normalisation
  /// statistics, the weights of a loss, and an ONNX model's buffers.
  std::vector<std::string> wrt;
  std::vector<std::string> metrics;  ///< Blobs to report. One with several elements counts as their mean.
  Optimizer optimizer = Adam{};
  UpdateOptions update;  ///< Its `rate_blob` is not for train(), which sets the rate itself.
  Schedule schedule = Schedule::kConstant;
  int64_t warmup = 0;  ///< For this many steps the rate rises evenly. The schedule spans the rest.
  /// A schedule of your own: a further factor for the rate, given how many steps are done, and of how many.
  std::function<double(int64_t step, int64_t steps)> rate_factor;
  int64_t batch = 64;
  int64_t epochs = 1;
  /// Runs the net on each row as a batch of one, so that each takes its own branches and trips.
  bool per_example = false;
  uint64_t seed = 0;                                  ///< For the order of the rows, and for random operators.
  int threads = 0;                                    ///< At most this many; 0 for one on each core.
  std::function<void(const Progress&)> on_step;       ///< Called after every step.
  std::function<void(const std::string&)> on_notice;  ///< Told of a resumed run, a damaged checkpoint, and the like.
  Checkpoints checkpoints;
  /// Files for the metrics over time: a table if the name ends in `.csv`, and curves if in `.svg`.
  std::vector<std::string> logs;
  int64_t log_every = 0;  ///< Steps for each entry; 0 for as many as give at most 1000 entries.
  Peers peers;
  /// Told of what may not be meant: weights that an exporter merged or split, or a branch that decides for many rows.
  std::function<void(const std::string&)> on_warning;
  bool recompute = false;  ///< The same steps in less memory, as with_recomputation() gives them.
  /// If not 0, a batch runs this many rows at a time, and their gradients are added up. That is the step of the whole
  /// batch, in less memory, but for dropout and batch statistics, of which each part has its own.
  int64_t micro_batch = 0;
  /// Weights without weight decay: names, globs or scopes, as choose_parameters() takes them to freeze.
  std::vector<std::string> no_decay;
  /// Held-out rows of the same blobs as the data. They are evaluated after each epoch, for the logs and `on_test`.
  TensorMap test;
  std::function<void(const Progress&, const Metrics& of_test)> on_test;
};

/// The training is over and its weights are sound, but the last checkpoint or a log could not be written.
class TrainingNotRecorded : public Error {
 public:
  explicit TrainingNotRecorded(const Error& error) : Error(error) {}
};

/// Trains the weights on shuffled batches of `data`, whose tensors have one row for each example along their first
/// axis. An epoch's last batch may be smaller. The weights start as the workspace's blobs, or else the net's
/// initializers, and end in the workspace. A step that fails, as when the loss is not finite, throws and changes none.
/// A run that is cancelled (limits.h), or whose `on_step` throws Cancelled, first writes a checkpoint and its logs.
Progress train(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options);

/// The losses and metrics of `options` over all rows of `data`, with dropout off and normalisation statistics fixed.
Metrics evaluate(Net net, const Workspace& workspace, const TensorMap& data, const TrainOptions& options);

}  // namespace backflow
