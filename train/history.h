#pragma once

#include <backflow/train.h>

#include <span>

#include "plot/curves.h"

namespace backflow {

/// The metrics of a run: their means over this epoch, and a log of their means over stretches of steps. Each batch
/// counts by its rows.
class History {
 public:
  History(const TrainOptions& options, int64_t steps_in_epoch, int64_t steps);

  /// Takes the reported_values() of the step that `progress` has just counted.
  void add(const Progress& progress, std::span<const double> values, int64_t rows, double rate);
  /// The means over the epoch of the last step.
  void report(Metrics& metrics) const;

  void save(TensorMap& tensors) const;
  /// Takes out what save() put in.
  void restore(TensorMap& tensors);

  bool has_entries() const { return !entries_.empty(); }
  /// Throws unless write() knows the format that the name ends in, and can start the file.
  static void check_path(const std::string& path);
  void write(const std::string& path) const;

 private:
  bool is_entry_due(const Progress& progress) const;
  size_t entry_size() const;
  std::vector<Curve> curves() const;

  std::vector<std::string> names_;
  std::vector<size_t> alphabetical_;  // The order of a Metrics.
  int64_t steps_in_epoch_;
  int64_t every_;
  bool follows_epochs_;
  std::vector<double> epoch_, stretch_;  // the rows, and then the sum of each value
  std::vector<double> entries_;
};

}  // namespace backflow
