// What the lowerings of several families of Caffe2's operators have in common.
#pragma once

#include <limits>

#include "ops/fitting.h"
#include "ops/lowering.h"
#include "ops/primitives.h"

namespace backflow::caffe2 {

/// The element type that an argument gives as a number or a name of TensorProto.DataType.
DType data_type(Args args, std::string_view name);
/// "NCHW" or "NHWC".
std::string_view storage_order(Args args);

/// As flatten(), but the axis must exist, as in Caffe2.
inline Value as_rows(Value x, int64_t axis) { return emit(kFlatten, {x}, {{"axis", axis}, {"strict", 1}}); }
inline Value as_vector(Value x) { return reshape(x, integers(x.graph(), {-1})); }
inline Value as_scalar(Value x) { return reshape(x, integers(x.graph(), {})); }
inline Value unsqueeze(Value x, int64_t axis) { return emit(kUnsqueeze, {x, integers(x.graph(), {axis})}); }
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

/// A list of axes, which Caffe2 takes in any order and more than once.
Value distinct_axes(Graph& graph, std::span<const int64_t> axes);
/// The lengths as int64, once each is known to be a whole number from 0 to `extent`.
Value lengths_up_to(Value extent, Value lengths);

/// Input 1, which must have the shape of input 0.
inline Value second_of_same_shape(const Lowering& op) {
  return expect_shape(op.input(1), shape_of(op.input(0)), "the second input");
}
/// The mean of all elements. As in Caffe2, that of none is 0.
inline Value mean_of_all(Value x) { return emit(kReduceMean, {x}, {{"zero_if_empty", 1}}); }
/// As scalar_like(), but refuses integers, which would truncate the value.
inline Value float_like(Value like, double value) { return affine(scalar_like(like, value), 1); }
/// A bool scalar: whether the elements of `like` are floats.
inline Value holds_floats(Value like) {
  const Value half = scalar_like(like, 0.5);
  const Value above_zero = less(scalar_like(like, 0), half);
  return emit(kAnd, {above_zero, less(half, scalar_like(like, 1))});
}
/// x, raised to `floor`. What is raised gets no gradient.
inline Value at_least(Value x, double floor) {
  const Value bound = float_like(x, floor);
  return select(emit(kLessEqual, {x, bound}), bound, x);
}

}  // namespace backflow::caffe2
