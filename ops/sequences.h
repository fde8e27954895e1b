// A sequence of tensors is a tape with one field, whose newest record is the last element.
//
// Its gradient is a tape too, lined up with it at the newest record. Any field of that tape may be absent, and so may
// all that is older than some record. Only TapeLength and TapeExtents count from the oldest record, and neither is
// ever applied to a gradient.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable sequence_primitives();
extern const Primitive kTapeLength, kTapeExtents, kTapeJoin, kTapeSplit, kTapeCut, kTapeSplice;

/// Of TapeJoin, TapeSplit and TapeExtents.
struct SequenceSettings {
  static SequenceSettings of(Args args) { return {args.integer("axis", 0), args.flag("reverse")}; }

  int64_t axis;
  bool reverse;
};

}  // namespace backflow
