// The 16-bit floats that files hold. Tensors hold them as float32, which loses nothing.
#pragma once

#include <backflow/tensor.h>

namespace backflow {

enum class Half : uint8_t { kFloat16, kBfloat16 };

/// The float32 values of a uint16 tensor of bits.
Tensor from_half_bits(const Tensor& bits, Half format);
/// The bits of the nearest values; of two, the even one. Throws if a finite value is too large.
Tensor to_half_bits(const Tensor& values, Half format);

}  // namespace backflow
