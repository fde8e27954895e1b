// Primitives in which each result depends on a whole line or matrix: scans, the Fourier transform and determinants.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable transform_primitives();
extern const Primitive kCumSum, kRecurrence, kFourier, kDet, kCofactors;

}  // namespace backflow
