// Operators of your own.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include <backflow/array.h>
#include <backflow/net.h>

namespace backflow {

/// Its functions may be called on any thread, and must depend on their arguments alone.
struct CustomOperator {
  std::string type;
  size_t inputs = 1;
  size_t outputs = 1;
  /// The types of the outputs, from those of the inputs, in which a dimension may still be -1. By default every output
  /// is like the first input.
  std::function<std::vector<TensorType>(const std::vector<TensorType>& inputs)> types;
  /// check_gradients() gives it float64 in place of float32.
  std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs)> forward;
  /// From the gradient of each output to that of each input, or `Array()` for an input that has none. It is traced
  /// without types or shapes, so it has derivatives of its own, and cannot use parameters or randomness.
  std::function<Arrays(const Arrays& inputs, const Arrays& outputs, const Arrays& gradients)> gradient;
};

/// Adds the operator to the domain "custom", for the life of the process, and returns it as call() takes it. Throws if
/// the type is taken.
Operator define_operator(CustomOperator definition);

}  // namespace backflow
