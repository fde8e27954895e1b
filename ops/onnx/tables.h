// ONNX's operators, by family.
#pragma once

#include <array>

#include "ops/lowering.h"

namespace backflow::onnx {

OperatorTable elementwise_operators();
OperatorTable activation_operators();
OperatorTable fill_operators();
OperatorTable layout_operators();
OperatorTable indexing_operators();
OperatorTable reduction_operators();
OperatorTable matrix_operators();
OperatorTable recurrent_operators();

inline constexpr std::array kTables{
    elementwise_operators, activation_operators, fill_operators,   layout_operators,
    indexing_operators,    reduction_operators,  matrix_operators, recurrent_operators,
};

}  // namespace backflow::onnx
