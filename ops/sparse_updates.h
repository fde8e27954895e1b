// Optimiser steps on chosen rows of a table. An index that comes twice takes two steps, one after the other.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable sparse_update_primitives();
extern const Primitive kSparseAddUpdate, kSparseMomentumUpdate, kSparseAdagradUpdate, kSparseAdamUpdate;

}  // namespace backflow
