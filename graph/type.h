#pragma once

#include <backflow/workspace.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace backflow {

/// A dimension that is not known until the net runs.
inline constexpr int64_t kUnknownDim = -1;

/// What is known about a value before the net runs.
struct Type {
  enum class Kind : uint8_t {
    kNothing,  ///< never a tensor or a tape
    kTensor,   ///< of known element type and rank
    kTape,
    kAny,
  };

  static Type tensor(DType dtype, const Shape& shape) {
    return {.kind = Kind::kTensor, .dtype = dtype, .shape = shape};
  }
  static Type constant(const Tensor& value);
  /// An absent gradient or an unset blob.
  static Type missing() { return {.kind = Kind::kNothing, .partial = true}; }
  static Type any() { return {.kind = Kind::kAny, .partial = true}; }
  /// The type of a blob, leaving out its value.
  static Type of(const Blob& blob);

  bool is_tensor() const { return kind == Kind::kTensor; }
  /// A tensor with every dimension known.
  bool is_static() const;
  bool is_static(DType wanted) const { return is_static() && dtype == wanted; }

  Kind kind = Kind::kNothing;
  bool partial = false;  ///< It may be absent or unset instead; the rest holds for when it is not.
  DType dtype = DType::kFloat32;
  Shape shape;
  std::optional<Tensor> value;
  std::shared_ptr<const std::vector<Type>> fields;  ///< Of a tape's records; null for a tape that is always empty.
};

/// Widens `type` so that it also covers `other`. Returns whether it changed.
bool widen(Type& type, const Type& other);

bool is_known(const Shape& shape);
/// The product of the dimensions in [first, last), or kUnknownDim.
int64_t product(const Shape& shape, int first, int last);

/// "float32[?, 3]"
std::string to_string(const Type& type);

}  // namespace backflow
