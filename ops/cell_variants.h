// Recurrent cells with other activations than the usual ones, `clip` or `input_forget`.
#pragma once

#include "kernels/cells.h"
#include "ops/primitives.h"

namespace backflow::recurrent {

/// The cell's variant or, if it has none, the one that does what the cell does.
kernels::CellVariant variant_of(const kernels::Cell& cell);

/// Gives the cell what the arguments say, which are spelt as ONNX's. They may hold the activations of several
/// directions. A cell that needs no variant gets none.
void read_variant(kernels::Cell& cell, Args args, size_t side = 0, size_t directions = 1);
/// Appends the arguments that read_variant() takes, if the cell has a variant.
void write_variant(const kernels::Cell& cell, Arguments& arguments);

Value activate(const kernels::CellActivation& activation, Value x);

}  // namespace backflow::recurrent
