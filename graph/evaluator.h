#pragma once

#include <vector>

#include "graph/primitive.h"

namespace backflow {

/// Applies primitives to blobs with their reference kernels. Keeps its scratch space between calls.
class Evaluator {
 public:
  /// With `all_float64`, results that would be float32 are float64, unrounded.
  explicit Evaluator(bool all_float64 = false) : all_float64_(all_float64) {}

  /// May move from the inputs. The caller has refused unset ones, since it knows their names.
  void evaluate(const Node& node, std::span<Blob> inputs, std::span<Blob> outputs);

  /// The first half of evaluate(): settles the cases in which a blob is not a tensor. False if the node is left to do.
  static bool apply_to_blobs(const Node& node, std::span<Blob> inputs, std::span<Blob> outputs);

  /// Runs the type rule on tensors. The result holds, and keeps the inputs alive, until forget() or the next call.
  Inference infer(const Node& node, std::span<const Blob> inputs);
  std::span<const Type> output_types() const { return output_types_; }
  void forget() { input_types_.clear(); }

 private:
  bool all_float64_;
  std::vector<Type> input_types_;
  std::vector<const Type*> input_pointers_;
  std::vector<Type> output_types_;
};

}  // namespace backflow
