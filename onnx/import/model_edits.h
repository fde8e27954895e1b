// Changes to the graph of a file that is being written back.
#pragma once

#include <backflow/tensor.h>

#include "proto/onnx_tensors.h"

namespace backflow::onnx {

/// Puts an initializer in the place of each Identity that makes one of `weights` out of another.
void store_aliases(pb::ModelProto& model, const TensorMap& weights);

/// Turns dropout off, and makes batch normalisation use its stored statistics.
void set_evaluation_mode(pb::ModelProto& model);

}  // namespace backflow::onnx
