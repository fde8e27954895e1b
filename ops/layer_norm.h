// Layer normalisation with its scale and bias, fused because every transformer is full of it.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable layer_norm_primitives();
extern const Primitive kLayerNorm, kLayerNormGradient;

}  // namespace backflow
