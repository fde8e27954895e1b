// What several families of ONNX Runtime's operators have in common.
#pragma once

#include "ops/onnx/shorthand.h"

namespace backflow::microsoft {

/// Null if it is left out.
inline Value optional_input(const Lowering& op, size_t i) { return op.has_input(i) ? op.input(i) : Value(); }

/// For an input that must be there, although an earlier one need not.
inline Value needed_input(const Lowering& op, size_t i, std::string_view name) {
  if (!op.has_input(i)) fail("the input {} is missing", quote(name));
  return op.input(i);
}

/// `term` may be null.
inline Value plus_any(Value x, Value term) { return term ? x + term : x; }

/// (a - a_zero) (b - b_zero) * a_scale * b_scale, as floats. The zero points may be null.
Value dequantized_product(Value a, Value a_scale, Value a_zero, Value b, Value b_scale, Value b_zero);

}  // namespace backflow::microsoft
