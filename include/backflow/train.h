// Optimisers, and a trainer for data that fits in memory.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include <backflow/gradient.h>
#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

// An optimiser's apply() appends operators that update, in place, each blob that has a gradient. Its state starts at
// zero and lives in the workspace, under names that begin with "backflow/optimizer/". If `rate_blob` is given, each
// step takes its rate from that float32 scalar, which the caller sets.

struct Sgd {
  Net apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob = {}) const;

  double rate = 0.01;
};

struct Momentum {
  Net apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob = {}) const;

  double rate = 0.01;
  double momentum = 0.9;
};

struct Adagrad {
  Net apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob = {}) const;

  double rate = 0.01;
  double epsilon = 1e-10;
};

struct Adam {
  Net apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob = {}) const;

  double rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

/// Adam, with each weight also shrunk by `rate * weight_decay` of itself at every step.
struct AdamW {
  Net apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob = {}) const;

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
};

/// Means over rows: the total loss under "loss", and each metric under its blob's name.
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

struct TrainOptions {
  std::vector<Loss> losses = {"loss"};  ///< Each is a mean over its batch: one number, unless it has a seed.
  /// The blobs to update. By default, the workspace's float tensors that the net reads, other than normalisation
  /// statistics and the weights of a loss.
  std::vector<std::string> wrt;
  std::vector<std::string> metrics;  ///< Blobs to report. One with several elements counts as their mean.
  Optimizer optimizer = Adam{};
  Schedule schedule = Schedule::kConstant;
  int64_t batch = 64;
  int64_t epochs = 1;
  /// Runs the net on one row at a time, in parallel, so that each row takes its own branches and trips.
  bool per_example = false;
  uint64_t seed = 0;                             ///< For the order of the rows, and for random operators.
  int threads = 0;                               ///< At most this many; 0 for one on each core.
  std::function<void(const Progress&)> on_step;  ///< Called after every step.
};

/// Trains the weights in `workspace` on shuffled batches of `data`, whose tensors have one row for each example along
/// their first axis. An epoch's last batch may be smaller. Throws as soon as the loss is not finite.
Progress train(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options);

/// The losses and metrics of `options` over all rows of `data`, with dropout off and normalisation statistics fixed.
Metrics evaluate(Net net, const Workspace& workspace, const TensorMap& data, const TrainOptions& options);

}  // namespace backflow
