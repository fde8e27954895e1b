// What ONNX's normalisations share with its pools and its attention.
#pragma once

#include "ops/onnx/shorthand.h"

namespace backflow::onnx {

/// |x| to the power of p.
Value lp_power(Value x, double p);
/// The p-th root of a sum of those. Its gradient at 0 is 0.
Value lp_root(Value sum, double p);

/// x in at least the precision of the element type that an attribute names.
Value in_precision(Value x, Args args, std::string_view name);

}  // namespace backflow::onnx
