// The primitives of ops/sequences.h, on tapes as tapes.h lays them out.
#pragma once

#include "onnx/export/tapes.h"

namespace backflow::onnx_export {

bool works_on_sequences(const Primitive& primitive);

/// Returns the node's outputs.
std::vector<Held> translate_sequence(Builder& build, const Node& node, const std::vector<Held>& inputs, Slots& slots);

}  // namespace backflow::onnx_export
