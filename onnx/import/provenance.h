// What an ONNX file says about itself.
#pragma once

#include <backflow/net.h>

#include "proto/onnx_tensors.h"

namespace backflow::onnx {

/// Gives the net that was read from `model` its provenance.
void note_provenance(const pb::ModelProto& model, const TensorStore& store, const Halves& halves, Net& net);

}  // namespace backflow::onnx
