// Checks on a tensor that leave its elements as they are, for operators that are stricter than the primitives under
// them.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable fitting_primitives();
extern const Primitive kExpectShape, kAlign, kRequire;

/// x, once it is known to have that shape, in which -1 allows any dimension. `role` names x in the error.
inline Value expect_shape(Value x, Value shape, const char* role) {
  return emit(kExpectShape, {x, shape}, {{"role", role}});
}
inline Value expect_rank(Value x, int rank, const char* role) {
  return expect_shape(x, integers(x.graph(), std::vector<int64_t>(rank, -1)), role);
}

/// x, once every element of `condition` is known to be true. The error is `message`.
inline Value require(Value x, Value condition, const char* message) {
  return emit(kRequire, {x, condition}, {{"message", message}});
}

}  // namespace backflow
