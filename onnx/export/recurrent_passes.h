// ONNX has no packed sequences. These rewrites get rid of the packing that they can; Primitive::decompose turns the
// rest, with every other use of batch_sizes, into plain operators on the lengths. Each returns whether it changed
// anything, and leaves the types out of date.
//
//   Recurrent(Pack(x, lengths)) packed    =>   Pack(Recurrent(x, lengths), lengths)
//   Unpack(Pack(y, lengths))              =>   y, with zeros for padding, cut to the longest length
#pragma once

#include "passes/types.h"

namespace backflow::onnx_export {

/// Has each packed recurrent layer take padded data and lengths, and packs its result instead.
bool push_packing_past_layers(Graph& graph, Types& types);
/// Removes a Pack whose data is directly unpacked, and reads `batch_sizes[0]` off the shape of what was packed.
bool remove_needless_packing(Graph& graph, Types& types);
/// ONNX's layers need their hidden size as a number, and ONNX Runtime has them for float32 only. Others become loops.
bool write_other_layers_as_loops(Graph& graph, Types& types);

}  // namespace backflow::onnx_export
