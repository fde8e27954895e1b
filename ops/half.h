// What a cast to a 16-bit float leaves of a float32.
#pragma once

#include "ops/primitives.h"

namespace backflow {

/// Its gradient passes unchanged, as PyTorch's does. The flag `bfloat16` chooses that format over float16.
extern const Primitive kRoundToHalf;

}  // namespace backflow
