// From a prepared graph to ONNX operators: the walk, branches and loops, and what may be absent.
#pragma once

#include "onnx/export/builder.h"
#include "passes/types.h"

namespace backflow::onnx_export {

bool can_emit(const Primitive& primitive);

/// Returns the graph's results. An argument that is null is unset. Throws one error that lists all that is refused.
Wires emit_graph(Builder& build, const Graph& graph, const Types& types, const Wires& arguments);

}  // namespace backflow::onnx_export
