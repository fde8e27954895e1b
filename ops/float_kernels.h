// For fast kernels that serve both types of floats.
#pragma once

#include "graph/primitive.h"

namespace backflow {

/// The kernel that `make(T{})` gives for float or double, and none for any other type.
template <class Make>
Kernel float_kernel(DType dtype, const Make& make) {
  if (dtype == DType::kFloat32) return make(float{});
  return dtype == DType::kFloat64 ? Kernel(make(double{})) : Kernel();
}

/// An input that is one float of either type, such as a learning rate.
class RealInput {
 public:
  RealInput(const Inference& node, size_t input) : input_(input), is_wide_(node.dtype(input) == DType::kFloat64) {}
  double operator()(const Operands& at) const { return is_wide_ ? *at.in<double>(input_) : *at.in<float>(input_); }

 private:
  size_t input_;
  bool is_wide_;
};

}  // namespace backflow
