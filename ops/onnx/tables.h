// ONNX's operators, by family.
#pragma once

#include <array>

#include "ops/lowering.h"

namespace backflow::onnx {

inline constexpr std::array<OperatorTable (*)(), 0> kTables{};

}  // namespace backflow::onnx
