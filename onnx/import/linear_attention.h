// LinearAttention is a recurrence, and a lowering cannot hold a loop. So it is read as a function with a Scan.
#pragma once

#include "onnx/import/reader.h"

namespace backflow::onnx {

inline constexpr std::string_view kLinearAttention = "LinearAttention";

/// The function that does what this node does.
pb::FunctionProto linear_attention(const Call& call);

}  // namespace backflow::onnx
