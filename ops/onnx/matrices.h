// Matrix products that several families of ONNX's operators share.
#pragma once

#include "ops/onnx/shorthand.h"

namespace backflow::onnx {

/// As matmul(), but either operand may be a vector.
Value product(Value a, Value b);

/// The sum of products that the equation describes.
Value einsum(std::string_view equation, ValueList operands);

}  // namespace backflow::onnx
