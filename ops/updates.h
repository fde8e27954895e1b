// What surrounds the steps of optimisers, and their fast kernel.
#pragma once

#include <optional>

#include "kernels/optimizers.h"
#include "ops/float_kernels.h"
#include "ops/primitives.h"

namespace backflow {

extern const Primitive kStepCount, kClipGradients, kCheckedLoss;

/// The place of an update's optional last input, which says whether to take the step. Adam alone has three outputs,
/// and a step count.
constexpr size_t update_switch(size_t outputs) { return outputs + (outputs == 3 ? 3 : 2); }

enum class UpdateRule : uint8_t { kSgd, kMomentum, kAdagrad, kAdam };

/// Nothing for a primitive that is no optimiser's step on a whole weight.
std::optional<UpdateRule> update_rule(const Primitive& primitive);

/// Each rule uses those that its primitive lists.
struct UpdateSettings {
  static UpdateSettings of(UpdateRule rule, Args args);

  double beta1;  ///< The `momentum`, for that rule.
  double beta2, epsilon, weight_decay, l2;
  bool lazy;
};

struct ClipSettings {
  static ClipSettings of(Args args);
  /// What the gradients are multiplied by, given the sum of their squares.
  double factor(double squares) const;

  double value, norm;  ///< Infinite where there is no limit.
};

/// SgdUpdate, MomentumUpdate, AdagradUpdate or AdamUpdate on float or double, with the operands of that primitive.
template <class T>
class UpdateKernel {
 public:
  UpdateKernel(UpdateRule rule, const Inference& node, size_t input_count);

  /// How many tensors it changes. The gradient is the input after them.
  size_t tensors() const { return rule_ == UpdateRule::kSgd ? 1 : rule_ == UpdateRule::kAdam ? 3 : 2; }

  void operator()(const Operands& at) const;
  /// For a gradient that holds only these rows, which rise. It is zero in all others.
  void on_rows(const Operands& at, std::span<const int64_t> rows) const;
  /// For a gradient that clamp_and_scale() has yet to work on. It must not be lazy.
  void on_clipped(const Operands& at, double limit, double factor) const;

 private:
  bool is_skipped(const Operands& at) const { return switch_ > 0 && !*at.in<bool>(switch_); }
  kernels::AdamStep step_of(const Operands& at) const;
  void run(const kernels::AdamStep& step, const Operands& at, int64_t offset, int64_t count, const T* g) const;
  void run_row(const kernels::AdamStep& step, const Operands& at, int64_t row, const T* g) const;
  void run_without_gradient(const kernels::AdamStep& step, const Operands& at, int64_t first, int64_t last) const;

  UpdateRule rule_;
  UpdateSettings settings_;
  RealInput rate_;
  int64_t rows_, width_;
  size_t switch_;  // the input that says whether to step, or 0
};

}  // namespace backflow
