// Values of a model whose element types no tensor here has. They stop it only where they would change a result.
#pragma once

#include <span>
#include <string>
#include <unordered_map>

namespace backflow::onnx {

/// A 16-bit float is held as float32, which is right for as long as the model only moves it and then casts it. Any
/// other such value, as of strings, has no blob, and nothing may read it.
class ForeignValues {
 public:
  /// Notes the TensorProto.DataType of a stored value.
  void note(const std::string& blob, int64_t data_type);
  /// Throws if the operator cannot be given these blobs.
  void follow(std::string_view type, std::span<const std::string> inputs, std::span<const std::string> outputs);
  /// Throws if the blob is one of them.
  void refuse(const std::string& blob) const;

 private:
  std::unordered_map<std::string, int64_t> types_;
};

}  // namespace backflow::onnx
