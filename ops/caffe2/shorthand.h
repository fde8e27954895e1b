// What the lowerings of several families of Caffe2's operators have in common.
#pragma once

#include "ops/shorthand.h"

namespace backflow::caffe2 {

/// The element type that an argument gives as a number or a name of TensorProto.DataType.
DType data_type(Args args, std::string_view name);
/// "NCHW" or "NHWC".
std::string_view storage_order(Args args);

/// As flatten(), but the axis must exist, as in Caffe2.
inline Value as_rows(Value x, int64_t axis) { return emit(kFlatten, {x}, {{"axis", axis}, {"strict", 1}}); }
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
/// x, raised to `floor`. What is raised gets no gradient.
inline Value at_least(Value x, double floor) {
  const Value bound = float_like(x, floor);
  return select(emit(kLessEqual, {x, bound}), bound, x);
}

}  // namespace backflow::caffe2
