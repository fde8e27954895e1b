// Primitives that find places. A gather then reads them, so they need no gradient.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable searching_primitives();
extern const Primitive kTopPlaces, kTruePlaces, kRankRows;

struct TopSettings {
  static TopSettings of(Args args) { return {args.integer("axis", -1), args.flag("smallest")}; }

  int64_t axis;
  bool smallest;
};

}  // namespace backflow
