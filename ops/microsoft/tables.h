// The operators of the domain com.microsoft that ONNX Runtime's optimisers write, by family. Most are built from
// standard ones, so that a plan sees the same nodes as for the model before it was optimised.
#pragma once

#include <array>

#include "ops/lowering.h"

namespace backflow::microsoft {

OperatorTable attention_operators();
OperatorTable norm_operators();
OperatorTable fused_operators();

inline constexpr std::array kTables{attention_operators, norm_operators, fused_operators};

}  // namespace backflow::microsoft
