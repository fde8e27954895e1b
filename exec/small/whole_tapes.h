#pragma once

#include <span>

#include "exec/small/flat_tapes.h"
#include "scalar/frame.h"

namespace backflow::small {

/// The layout of the flat tape that a node reads or makes all at once, as TapeJoin does. Null for any other node.
const RecordLayout* whole_tape_of(const Node& node, const FlatTapes& tapes);

/// Does for such a node what its primitive's `apply` does on ordinary tapes.
void apply_to_flat_tape(const Node& node, const RecordLayout& layout, std::span<scalar::Arena> arenas,
                        std::span<Blob> inputs, std::span<Blob> outputs);

}  // namespace backflow::small
