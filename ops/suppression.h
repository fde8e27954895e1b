// Choosing among overlapping boxes, as detectors do.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable suppression_primitives();
extern const Primitive kNonMaxSuppression;

}  // namespace backflow
