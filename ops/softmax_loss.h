// The cross-entropy of logits against class labels, fused because nearly every classifier ends in it.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable softmax_loss_primitives();
extern const Primitive kSoftmaxLoss, kSoftmaxLossGradient;

/// -log(softmax(logits)[row, labels[row]]) for each row.
inline Value softmax_loss(Value logits, Value labels) {
  return logits.graph().add(kSoftmaxLoss, {logits, labels}, {}, 2).outputs[0];
}

}  // namespace backflow
