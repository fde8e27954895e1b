// A cross-entropy is a mean over the labels that count, and not over rows. Where labels may be ignored, or classes have
// weights, a batch's **label weight** is the mean weight of its labels: 1 if all count, and 0 if none does. The mean
// over several batches is then
//
//   sum(rows * label weight * loss) / sum(rows * label weight)
#pragma once

#include <backflow/train.h>

#include <span>
#include <vector>

namespace backflow {

class LabelWeight {
 public:
  /// For a loss to which all rows count alike.
  LabelWeight() = default;
  /// Finds out whether the only loss is that of with_criterion(), or straight from one of ONNX's loss operators, and
  /// has the net compute the weight.
  LabelWeight(Net& net, const TrainOptions& options);

  /// Whether that one of the reported_values() is a mean over labels.
  bool weighs(size_t value) const { return value < weighs_.size() && weighs_[value]; }
  /// With the weight as a last metric, if there is one. The members below are for the values of those options.
  TrainOptions reported(TrainOptions options) const;
  double among(std::span<const double> values) const { return weighs_.empty() ? 1 : values.back(); }

  /// With each mean over labels times the weight, so that means over rows combine them.
  TrainOptions multiplied(TrainOptions options) const;
  /// Turns such means over rows back. Without any label they are 0.
  void divide(std::span<double> values) const;

 private:
  std::vector<bool> weighs_;
};

/// For a criterion that has just written `loss`, `accuracy` and reserved::kLabelWeight.
void mark_means_over_labels(Net& net);

}  // namespace backflow
