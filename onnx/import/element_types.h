// Values of a model whose element types no tensor here has.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "runtime/half.h"

namespace backflow::onnx {

struct Call;

/// A 16-bit float is held as float32. Its own type matters to CastLike, and to the files that it is written to. Any
/// other such value, as of strings, has no blob, and stops the model only if something reads it.
class ForeignValues {
 public:
  /// Notes a TensorProto.DataType.
  void note(const std::string& blob, int64_t data_type);
  void note_like(const std::string& blob, const std::string& like);
  /// Notes the types of the outputs of an operator without subgraphs. Throws if it cannot be given its inputs.
  void follow(const Call& call);
  /// Throws if the value has no blob.
  void refuse(const std::string& blob) const;

  std::optional<Half> half(const std::string& blob) const { return half_of(halves_, blob); }
  const Halves& halves() const { return halves_; }

 private:
  Halves halves_;
  std::unordered_map<std::string, int64_t> unreadable_;
};

}  // namespace backflow::onnx
