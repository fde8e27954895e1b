// SoftmaxLoss and its gradient, without the softmax. Only passes make these primitives.
//
// The scores are a matrix, and the labels int64. With the argument `rows`, label i belongs to row rows[i], and the
// other rows have none. These are distinct.
#pragma once

#include "graph/primitive.h"

namespace backflow {

/// CrossEntropy(scores, labels, [ignored]) -> (losses, scales). A row that is ignored has the loss 0, and is not read.
extern const Primitive kCrossEntropy;

/// CrossEntropyGradient(scores, labels, scales, g): the gradient of all the scores, given that of the losses. The
/// labels and the scales are those of a CrossEntropy, so it cannot fail.
extern const Primitive kCrossEntropyGradient;

}  // namespace backflow
