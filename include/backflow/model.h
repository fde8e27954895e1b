// Working with a model that has no loss of its own: attaching one, choosing what to train, and predicting.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

enum class Criterion : uint8_t {
  kCrossEntropy,  ///< a score for each class along the last axis, against integer labels, of which -100 is ignored
  kBinaryCrossEntropy,  ///< a score for each element, against targets from 0 to 1
  kMeanSquaredError,
};

/// Appends the blob `loss`, the criterion's mean between `output` and the fed blob `target`, and for the
/// cross-entropies also `accuracy`. They replace the model's own blobs of those names. `output` may be left out if the
/// model has only one. Scores are logits; if the model ends in a softmax or a sigmoid, its input is used.
Net with_criterion(Net net, Criterion criterion, const std::string& target, const std::string& output = {});

/// Turns dropout off, and makes batch normalisation use its stored statistics. predict() and evaluate() do so
/// themselves.
Net in_evaluation_mode(Net net);

/// The blobs to train: those that `wrt` names, or else the default ones, less those that `freeze` names.
/// A word is an exact name or, failing that, a glob or a scope. Throws if one matches nothing.
std::vector<std::string> choose_parameters(const Net& net, const TensorMap& parameters,
                                           const std::vector<std::string>& wrt,
                                           const std::vector<std::string>& freeze = {});

/// Exporters merge initializers that are equal, and leave an Identity under each other name. This makes each such alias
/// an initializer again. A word is the name or a glob of an initializer, or of one alias. Throws if one finds no alias.
void untie(Net& net, const std::vector<std::string>& words);

struct RowSplit {
  std::vector<int64_t> train;
  std::vector<int64_t> test;
};

/// Holds out a share of the rows, chosen by the seed alone. Each part keeps its order, and has at least one row.
RowSplit split_rows(int64_t rows, double holdout, uint64_t seed);

struct PredictOptions {
  /// By default, those of the model's outputs that need no blob that is missing, and have a value for each row.
  std::vector<std::string> fetch;
  int64_t batch = 64;
  bool per_example = false;  ///< As in TrainOptions. A fetch then need not have an axis for the rows.
  int threads = 0;           ///< At most this many; 0 for one on each core.
  /// Told if a branch or a loop decides for several rows at once, by their data.
  std::function<void(const std::string&)> on_warning;
};

/// The fetches for every row of `data`, in order, in evaluation mode. Only what they need is run.
TensorMap predict(Net net, const Workspace& workspace, const TensorMap& data, const PredictOptions& options = {});

/// float32[rows, classes], from what predict() gave for the classifier's blob `output`. One score for each row is that
/// of the second of two classes.
Tensor class_probabilities(const Net& net, const std::string& output, const Tensor& scores);

}  // namespace backflow
