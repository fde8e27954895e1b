// What ONNX's normalisations share with its pools and its attention.
#pragma once

#include "ops/onnx/shorthand.h"

namespace backflow::onnx {

/// The p-norms along the axes, which are kept. The gradient at 0 is 0.
Value lp_norms(Value x, Value axes, double p);

/// x in at least the precision of the element type that an attribute names.
Value in_precision(Value x, Args args, std::string_view name);

}  // namespace backflow::onnx
