// Lowering Caffe2's gradient operators by the gradient rules of the primitives under their forward operators.
#pragma once

#include <vector>

#include "ops/lowering.h"

namespace backflow::caffe2 {

/// One of Caffe2's operators that is not a gradient operator.
const OperatorType& forward_type(std::string_view name);

/// A gradient operator, with a letter for what each of its inputs is:
///   a to e   inputs 0 to 4 of the forward operator      y   its output 0
///   G, H     the gradients of its outputs 0 and 1       _   not needed
class Pullback {
 public:
  /// `roles` may hold alternatives for different numbers of inputs, separated by spaces.
  Pullback(Lowering& lowering, std::string_view forward_name, std::string_view roles);

  /// Null if the operator has no such input. Assign a stand-in for a forward input that it is not given.
  Value& operator[](char role) { return values_[slot(role)]; }

  /// The gradients of the forward inputs that `wanted` names, with zeros where there is none. The forward operator is
  /// lowered again, with the gradient operator's arguments; a plan drops or merges those nodes.
  std::vector<Value> gradients(std::string_view wanted);
  /// Sets the operator's outputs to the gradients of the first so many of `order`.
  void give(std::string_view order);

  Lowering& op;
  std::string_view forward;

 private:
  static constexpr std::string_view kRoles = "abcdeGHy_";
  static size_t slot(char role) { return kRoles.find(role); }

  std::array<Value, kRoles.size()> values_;
};

}  // namespace backflow::caffe2
