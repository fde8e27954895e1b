#pragma once

#include <backflow/train.h>

#include <optional>
#include <string>
#include <vector>

#include "ops/updates.h"

namespace backflow {

/// The blob in which the gradients of a weight add up.
std::string sum_blob(const std::string& weight);

/// One set of gradients in a workspace. Everything here works in place, so that there is never a second.
class GradientSums {
 public:
  /// Zeros like each weight. The workspace must outlive this.
  GradientSums(Workspace& workspace, const std::vector<Gradient>& gradients);

  const Tensor& operator[](size_t index) const { return sums_[index]->tensor(); }
  std::optional<size_t> first_not_finite() const;

  void clear();
  void add(const GradientSums& other);
  void add_up_over(const Peers& peers);
  void divide_and_clip(double divisor, const ClipSettings& clipping);

 private:
  std::vector<Blob*> sums_;
};

/// Adds a tensor of floats to another of its type and size.
void add_into(Tensor& total, const Tensor& term);
void set_to_zero(Tensor& tensor);

}  // namespace backflow
