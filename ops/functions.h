// The less common elementwise functions: trigonometry and bits.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable function_primitives();
extern const Primitive kTan, kAsin, kAcos, kAtan, kSinh, kCosh, kAsinh, kAcosh, kAtanh, kBitwiseAnd, kBitwiseOr,
    kBitwiseXor, kShiftLeft, kShiftRight, kBitCast, kWiden;

/// x, but as float64 if it holds integers and `other` holds floats.
inline Value widened(Value x, Value other) {
  return cast_like(x, emit(kWiden, {scalar_like(x, 0), scalar_like(other, 0)}));
}
/// x, but as float64 if it holds integers.
inline Value as_real(Value x) { return widened(x, constant(x.graph(), Tensor::scalar(0.0F))); }

}  // namespace backflow
