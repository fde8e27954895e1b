// ONNX's If, Loop and Scan, written as If and While operators among primitives.
#pragma once

#include <array>
#include <string_view>

#include "onnx/import/reader.h"

namespace backflow::onnx {

inline constexpr std::array<std::string_view, 3> kControlTypes{"If", "Loop", "Scan"};

/// Appends the operators of a node of one of these types.
void read_control(Reader& reader, const Call& call, Net& net);

}  // namespace backflow::onnx
