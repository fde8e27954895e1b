// Short ways to say, in primitives, what many lowerings need.
#pragma once

#include <limits>

#include "ops/fitting.h"
#include "ops/lowering.h"
#include "ops/primitives.h"

namespace backflow {

inline Value as_vector(Value x) { return reshape(x, integers(x.graph(), {-1})); }
inline Value as_scalar(Value x) { return reshape(x, integers(x.graph(), {})); }
inline Value unsqueeze(Value x, int64_t axis) { return emit(kUnsqueeze, {x, integers(x.graph(), {axis})}); }
inline Value gather(Value x, Value indices, int64_t axis = 0) { return emit(kGather, {x, indices}, {{"axis", axis}}); }
inline Value join(ValueList parts, int64_t axis = 0) { return emit(kConcat, parts, {{"axis", axis}}); }
/// One integer, as an int64 vector.
inline Value as_count(Value x) { return cast(as_vector(as_scalar(x)), DType::kInt64); }
/// 0, 1 and so on, up to but without `stop`.
inline Value count_to(Value stop) { return emit(kRange, {scalar_like(stop, 0), stop, scalar_like(stop, 1)}); }

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr int64_t kToEnd = std::numeric_limits<int64_t>::max();
/// The dimensions of x in [first, last), as a vector. Negative bounds count from the end.
inline Value dimensions(Value x, int64_t first, int64_t last = kToEnd) {
  return emit(kSlice, {shape_of(x), integers(x.graph(), {first}), integers(x.graph(), {last})});
}
/// One dimension, as a vector. The axis must exist.
inline Value dimension(Value x, int64_t axis) { return emit(kExtents, {shape_of(x)}, {{"axis", axis}}); }

/// As scalar_like(), but refuses integers, which would truncate the value.
inline Value float_like(Value like, double value) { return affine(scalar_like(like, value), 1); }
/// A bool scalar: whether the elements of `like` are floats.
inline Value holds_floats(Value like) {
  const Value half = scalar_like(like, 0.5);
  const Value above_zero = less(scalar_like(like, 0), half);
  return emit(kAnd, {above_zero, less(half, scalar_like(like, 1))});
}

}  // namespace backflow
