#pragma once

#include <backflow/train.h>

#include <optional>

namespace backflow {

/// Measures a run's weights on its test rows. Only the first process does.
class HeldOut {
 public:
  /// The workspace must outlive this.
  HeldOut(const Net& net, const Workspace& workspace, const TensorMap& data, const TrainOptions& options);

  /// Leaves these weights to the workspace alone, so that they can change in place.
  void forget(const std::vector<std::string>& trained);

  bool has_rows() const { return !options_.test.empty(); }
  /// Throws at a fault in the test data, which should show now and not when the training is over.
  void try_first_batch() const;

  /// Whether there are rows, and someone who wants their metrics after each epoch.
  bool is_watched() const { return has_rows() && (options_.on_test || !options_.logs.empty()); }
  /// A fault in later rows must not cost the training, so it only warns, and ends the watch.
  std::optional<Metrics> measure();

 private:
  Net net_;
  const Workspace& workspace_;
  TrainOptions options_;
  std::function<void(const std::string&)> warn_;
};

}  // namespace backflow
