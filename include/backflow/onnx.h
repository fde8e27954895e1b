// Writing a net as an ONNX model of standard operators. load_net() reads one.
#pragma once

#include <string>
#include <vector>

#include <backflow/net.h>

namespace backflow {

struct ExportOptions {
  /// Before it, Softmax flattens its input, and Squeeze, Split and ReduceSum take no axes or sizes as inputs.
  static constexpr int kLowestOpset = 13;
  /// The next adds only element types that Backflow lacks, and ONNX Runtime has no random operators in it.
  static constexpr int kHighestOpset = 21;

  TensorMap examples;    ///< Of the inputs that the net does not declare. Only their element type and rank count.
  TensorMap parameters;  ///< Stored in the file beside the net's initializers, as inputs with a default.
  std::vector<std::string> fetch;  ///< The model's outputs, in order. By default the net's.
  bool frozen = false;  ///< Parameters without an example are no inputs, so a runtime may fold and pack them.
  int opset = 0;        ///< In that range, or 0 for the lowest that has all of the model's operators.
};

/// Sizes, branches and trip counts stay free. A net from differentiate() gives a model of its gradients.
/// If anything cannot be exported, it throws one error that lists all such operators, and writes nothing.
void export_onnx(Net net, const std::string& path, const ExportOptions& options = {});

}  // namespace backflow
