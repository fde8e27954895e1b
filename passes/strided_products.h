// Batches of matrix products that read their operands where they lie, and write their results where they are wanted.
#pragma once

#include "passes/rewriter.h"

namespace backflow {

/// A rule for a static float32 node. It turns a batched MatMul into such a product, which takes in the transposes,
/// reshapes, splits and scalings before it; and has one take in a transpose or a scaling after it.
bool fuse_strided_product(Rewriter& edit, const Node& node);

}  // namespace backflow
