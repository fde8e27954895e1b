// The 16-bit floats that files hold. Tensors hold them as float32, which loses nothing.
#pragma once

#include <backflow/tensor.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/byte_source.h"

namespace backflow {

enum class Half : uint8_t { kFloat16, kBfloat16 };

/// The tensors that have 16 bits in a file, by name.
using Halves = std::map<std::string, Half, std::less<>>;

/// "float16" or "bfloat16"
std::string_view to_string(Half format);

/// Nothing for a name that is not listed, and for elements that are not float32.
std::optional<Half> half_of(const Halves& halves, std::string_view name, DType dtype = DType::kFloat32);

/// A float32 tensor of the elements that `fill` gives in 16 bits, in order and a part at a time.
Tensor widened_tensor(Half format, const Shape& shape, const ByteSource::Read& fill);
Tensor widened_tensor(Half format, const Shape& shape, const ByteSource& bits);

/// The elements as a file holds them. With a format, each is the nearest value that it has, or of two the even one.
/// Beyond its range that is infinity.
ByteSource stored_bytes(const Tensor& tensor, std::optional<Half> format);

/// If rounding would make a finite element infinite, a phrase that says so: "70000 is beyond the range of float16".
std::optional<std::string> overflow_in(const Tensor& tensor, Half format);

}  // namespace backflow
