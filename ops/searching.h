// Primitives that find places. A gather then reads them, so they need no gradient.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable searching_primitives();
extern const Primitive kTopPlaces, kTruePlaces, kRankRows;

}  // namespace backflow
