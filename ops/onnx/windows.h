// What ONNX's convolutions and pools have in common.
#pragma once

#include "ops/onnx/shorthand.h"

namespace backflow::onnx {

/// The arguments of ops/window.h for an operator's kernel_shape, strides, dilations, pads, auto_pad, ceil_mode and
/// group.
Arguments window_geometry(Args args);

/// An attribute with a number for each entry of `dims`, as a vector. If it is left out, each number is `fallback`.
Value per_axis(Args args, const char* name, Value dims, int64_t fallback);

/// The `pads` before and after each entry of `dims`.
struct Pads {
  Pads(Args args, Value dims);

  Value before, after;
};

/// x, followed by zeros along each axis up to that shape.
Value extended(Value x, Value shape);

}  // namespace backflow::onnx
