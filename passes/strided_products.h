// Batches of matrix products that read their operands where they lie, and write their results where they are wanted.
#pragma once

#include <optional>

#include "passes/rewriter.h"

namespace backflow {

struct Scaling {
  Value x;
  double factor;
};

/// What a static node multiplies by a constant. Only a moderate factor counts: moving any other across a product would
/// change where that overflows.
std::optional<Scaling> as_scaling(const Types& types, const Node& node);

/// The axes of a Transpose whose type rule has passed.
Shape order_of(const Node& transpose, int rank);

/// A rule for a static float32 node. It turns a batched MatMul into such a product, which takes in the transposes,
/// reshapes, splits and scalings before it; and has one take in a transpose or a scaling after it.
bool fuse_strided_product(Rewriter& edit, const Node& node);

}  // namespace backflow
