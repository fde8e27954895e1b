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
OperatorTable quantization_operators();
OperatorTable signal_operators();
OperatorTable recurrent_operators();
OperatorTable sequence_operators();
OperatorTable convolution_operators();
OperatorTable pooling_operators();
OperatorTable norm_operators();
OperatorTable training_operators();
OperatorTable attention_operators();
OperatorTable resizing_operators();
OperatorTable sampling_operators();
/// Those of the domain ai.onnx.ml.
OperatorTable classical_operators();

inline constexpr std::array kTables{
    elementwise_operators, activation_operators, fill_operators,         layout_operators,    indexing_operators,
    reduction_operators,   matrix_operators,     quantization_operators, signal_operators,    recurrent_operators,
    convolution_operators, pooling_operators,    norm_operators,         training_operators,  attention_operators,
    resizing_operators,    sampling_operators,   sequence_operators,     classical_operators,
};

}  // namespace backflow::onnx
