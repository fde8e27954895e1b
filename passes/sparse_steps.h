// Optimiser steps on the rows of a table that have a gradient. Only passes make these primitives.
#pragma once

#include "graph/primitive.h"

namespace backflow {

/// SumRows((rows, indices, lengths)...) -> (rows, indices), for a table of that `shape` and `type`. A term is the
/// operands of a ScatterBags or, without lengths, of a ScatterAdd, with indices from CheckRows; one without rows is
/// left out. The indices rise, each with the sum of its rows. So that the shapes do not depend on how many indices
/// repeat, the last one is then repeated with rows of zeros.
extern const Primitive kSumRows;

/// SparseStep(operands..., indices): the update of that `rule`, with the outputs of a SumRows as its gradient.
extern const Primitive kSparseStep;

/// The type rule of an update that a pass has made for operands that fit.
inline void infer_updated(Inference& node) {
  for (size_t i = 0; i < node.output_count(); ++i) node.set(node.dtype(i), node.shape(i), i);
}

}  // namespace backflow
