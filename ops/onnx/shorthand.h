// What the lowerings of several families of ONNX's operators have in common.
#pragma once

#include "ops/choice.h"
#include "ops/placing.h"
#include "ops/shorthand.h"
#include "runtime/fail.h"

namespace backflow::onnx {

/// An operator without a version has the newest meaning.
inline int64_t opset(const Lowering& op) { return op.op.version == 0 ? kToEnd : op.op.version; }

/// The element type with this number in TensorProto.DataType. Throws for those that no tensor here can hold.
DType element_type(int64_t number);
/// The numbers of the 16-bit floats, which float32 holds.
inline constexpr int64_t kFloat16Number = 10, kBfloat16Number = 16;
/// The type that holds the one that an attribute names. 0 counts as left out.
std::optional<DType> element_type(Args args, std::string_view name);

/// Whether what was the attribute `name` before the opset `since`, and is an input from then on, is given as that
/// input. Throws if it is given in the form of the other opsets.
bool is_input(const Lowering& op, size_t input, std::string_view name, int64_t since);
/// The same for a list of integers, in either form. Null if it is left out.
Value integer_list(const Lowering& op, size_t input, std::string_view name, int64_t since);
/// Throws if that is null.
Value required_list(const Lowering& op, size_t input, std::string_view name, int64_t since);

/// The first output of another of ONNX's operators, in its newest meaning.
Value lowered(std::string_view type, ValueList inputs, Arguments arguments = {});
/// Its first `count` outputs.
std::vector<Value> lowered_outputs(std::string_view type, ValueList inputs, Arguments arguments, size_t count);

/// An int64 scalar.
inline Value number(Graph& graph, int64_t value) { return constant(graph, Tensor::scalar(value)); }
/// Integer arithmetic with a constant.
inline Value plus(Value x, int64_t term) { return x + scalar_like(x, static_cast<double>(term)); }
inline Value times(Value x, int64_t factor) { return x * scalar_like(x, static_cast<double>(factor)); }
inline Value count_from(Value start, Value stop) { return emit(kRange, {start, stop, scalar_like(stop, 1)}); }
inline Value less_equal(Value x, Value y) { return emit(kLessEqual, {x, y}); }
inline Value floored_remainder(Value x, Value y) { return emit(kMod, {x, y}, {{"floored", 1}}); }
inline Value clamp(Value x, Value low, Value high) { return emit(kMin, {emit(kMax, {x, low}), high}); }
inline Value transpose(Value x, const std::vector<int64_t>& axes) { return emit(kTranspose, {x}, {{"axes", axes}}); }

/// These give vectors of one int64, ready to be joined into a shape.
inline Value rank_of(Value x) { return shape_of(shape_of(x)); }
inline Value product_of(Value dims) { return reduce(kReduceProd, dims, {0}, true); }

/// How many elements lie between neighbours along each axis of a tensor with these dimensions.
Value strides_of(Value dims);
/// The vector, with axes of one element after it, so that it broadcasts along that axis of `like`.
Value along(Value vector, Value like, int64_t axis);
/// Each element's place along an axis of x, in a shape that broadcasts to x's.
inline Value positions(Value x, int64_t axis) { return along(count_to(extent(x, axis)), x, axis); }

}  // namespace backflow::onnx
