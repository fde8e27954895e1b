// What ONNX's attention and rotary positions share with those of other domains.
#pragma once

#include "ops/onnx/shorthand.h"

namespace backflow::onnx {

/// For adding to scores: 0 where it is allowed, and else minus infinity, in the element type of `like`.
Value barrier(Value allowed, Value like);

/// Turns pairs of numbers along the last axis of x[batch, heads, time, heads, size]: the first `width` or, if that is
/// null, all. The cosines and the sines are [batch, time, width / 2].
Value rotated(Value x, Value cosines, Value sines, Value width, bool interleaved);

}  // namespace backflow::onnx
