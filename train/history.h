#pragma once

#include <backflow/table.h>
#include <backflow/train.h>

#include <span>

#include "plot/curves.h"
#include "train/label_weight.h"

namespace backflow {

/// The metrics of a run: their means over this epoch, and a log of their means over stretches of steps. Each batch
/// counts by its rows or, for a mean over labels, by those.
class History {
 public:
  History(const TrainOptions& options, LabelWeight labels, int64_t steps_in_epoch, int64_t steps);

  /// Takes the values, as `labels` has them reported, of the step that `progress` has just counted.
  void add(const Progress& progress, std::span<const double> values, int64_t rows, double rate);
  /// Whether the last step ends both an epoch and an entry, and has no metrics of the test rows yet.
  bool awaits_test(const Progress& progress) const;
  void add_test(int64_t step, const Metrics& metrics);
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
  struct Sums {
    void clear();

    std::vector<double> totals;  // the rows, and then the sum of each value
    double ignored = 0;          // the rows that a mean over labels lacks
  };

  double mean(const Sums& sums, size_t value) const;
  Column test_column(size_t value) const;
  bool is_entry_due(const Progress& progress) const;
  size_t entry_size() const;
  std::vector<Curve> curves() const;

  std::vector<std::string> names_;
  std::vector<size_t> alphabetical_;  // The order of a Metrics.
  int64_t steps_in_epoch_;
  int64_t every_;
  bool follows_epochs_;
  bool has_test_;
  LabelWeight labels_;
  Sums epoch_, stretch_;
  std::vector<double> entries_;
  std::vector<double> test_entries_;  // each the step, and then the values
};

}  // namespace backflow
