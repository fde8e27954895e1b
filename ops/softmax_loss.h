// The cross-entropy of logits against class labels, fused because nearly every classifier ends in it.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable softmax_loss_primitives();
extern const Primitive kSoftmaxLoss, kSoftmaxLossGradient;

/// The label, which must name one of so many classes.
int64_t checked_label(int64_t label, int64_t classes);

/// The softmax of a row of only -inf is NaN. This is y, but `stand_in` where it is NaN and its gradient g is 0.
Value unless_unused(Value y, Value g, double stand_in = 0);
/// weight * cost, but 0 where the weight is 0, even if the cost is not finite.
Value weighted_cost(Value weight, Value cost);

/// -log(softmax(logits)[row, labels[row]]) for each row.
inline Value softmax_loss(Value logits, Value labels) {
  return logits.graph().add(kSoftmaxLoss, {logits, labels}, {}, 2).outputs[0];
}

}  // namespace backflow
