// What surrounds the steps of optimisers, and their fast kernel.
#pragma once

#include "kernels/optimizers.h"
#include "ops/primitives.h"

namespace backflow {

extern const Primitive kClipGradients, kCheckedLoss;

/// How CheckedLoss begins its refusal of a value.
inline constexpr std::string_view kLossIsNotFinite = "the loss is not finite";

/// SgdUpdate, MomentumUpdate, AdagradUpdate or AdamUpdate on float32, with the operands of that primitive.
class UpdateKernel {
 public:
  enum class Rule : uint8_t { kSgd, kMomentum, kAdagrad, kAdam };

  UpdateKernel(Rule rule, Args args, const Shape& weight);

  /// How many tensors it changes. The gradient is the input after them.
  size_t tensors() const { return rule_ == Rule::kSgd ? 1 : rule_ == Rule::kAdam ? 3 : 2; }

  void operator()(const Operands& at) const;
  /// For a gradient that holds only these rows, which rise. It is zero in all others.
  void on_rows(const Operands& at, std::span<const int64_t> rows) const;

 private:
  kernels::AdamStep settings(const Operands& at) const;
  void run(const kernels::AdamStep& step, const Operands& at, int64_t offset, int64_t count, const float* g) const;
  void run_row(const kernels::AdamStep& step, const Operands& at, int64_t row, const float* g) const;
  void run_without_gradient(const kernels::AdamStep& step, const Operands& at, int64_t first, int64_t last) const;

  Rule rule_;
  double beta1_, beta2_, epsilon_, weight_decay_;
  float l2_;
  bool lazy_;
  int64_t rows_, width_;
};

}  // namespace backflow
