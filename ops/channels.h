// Working on the channels of a [batch, channels, ...] tensor without knowing its rank.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable channel_primitives();
extern const Primitive kChannelsFirst, kChannelsLast, kPerChannel;

/// A vector with an entry for each channel of x, shaped to broadcast against x.
inline Value per_channel(Value vector, Value x, int64_t axis = 1) {
  return emit(kPerChannel, {vector, shape_of(x)}, {{"axis", axis}});
}

/// x under new dimensions, where 0 keeps the dimension at that place and -1 takes what is left.
inline Value regroup(Value x, std::initializer_list<int64_t> dims) {
  return emit(kReshape, {x, integers(x.graph(), dims)}, {{"copy_zeros", 1}});
}

/// A vector with the sum of each channel.
inline Value channel_sums(Value x) { return reduce(kReduceSum, reduce(kReduceSum, regroup(x, {0, 0, -1}), {2}), {0}); }

}  // namespace backflow
