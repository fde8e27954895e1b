// Activations whose plain formulas cancel or overflow, and the primitives that keep them from it.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable activation_primitives();
extern const Primitive kExpm1, kNormalCdf, kSoftsign, kSaturate;

/// x times the normal distribution function at x, or the usual approximation of that by tanh.
Value gelu_of(Value x, bool by_tanh);

}  // namespace backflow
