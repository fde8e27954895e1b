// Short ways to add ONNX operators. Each adds to the current body of its inputs' builder.
#pragma once

#include <limits>

#include "onnx/export/builder.h"
#include "runtime/half.h"

namespace backflow::onnx_export {

using List = std::vector<int64_t>;

inline constexpr int64_t kLastPlace = std::numeric_limits<int64_t>::max();

/// An operator with one output, whose element type follows from the inputs'. Where ONNX or ONNX Runtime lacks the
/// operator for a bool or a narrow integer, it is computed in a wider type.
Wire op(std::string_view type, Wires inputs, Arguments attributes = {});

/// ONNX's number for an element type.
int64_t type_code(DType dtype);
int64_t type_code(Half format);
Wire cast(Wire x, DType dtype);
inline Wire as_int64(Wire x) { return cast(x, DType::kInt64); }
/// A scalar with the element type of `like`.
inline Wire number(Wire like, double value) { return like.builder().scalar(like->dtype, value); }

inline Wire operator-(Wire x) { return op("Neg", {x}); }
inline Wire operator+(Wire x, Wire y) { return op("Add", {x, y}); }
inline Wire operator-(Wire x, Wire y) { return op("Sub", {x, y}); }
inline Wire operator*(Wire x, Wire y) { return op("Mul", {x, y}); }
inline Wire operator/(Wire x, Wire y) { return op("Div", {x, y}); }
inline Wire operator+(Wire x, double y) { return y == 0 ? x : x + number(x, y); }
inline Wire operator-(Wire x, double y) { return y == 0 ? x : x - number(x, y); }
inline Wire operator*(Wire x, double y) { return y == 1 ? x : x * number(x, y); }
inline Wire operator-(double x, Wire y) { return number(y, x) - y; }
inline Wire equal(Wire x, Wire y) { return op("Equal", {x, y}); }
inline Wire equal(Wire x, double y) { return equal(x, number(x, y)); }
inline Wire less(Wire x, Wire y) { return op("Less", {x, y}); }
inline Wire is_positive(Wire x) { return op("Greater", {x, number(x, 0)}); }
inline Wire at_least(Wire x, double least) { return op("Max", {x, number(x, least)}); }
inline Wire both(Wire x, Wire y) { return op("And", {x, y}); }
inline Wire either(Wire x, Wire y) { return op("Or", {x, y}); }
inline Wire where(Wire condition, Wire yes, Wire no) { return op("Where", {condition, yes, no}); }
inline Wire where(Wire condition, Wire yes, double no) { return where(condition, yes, number(yes, no)); }

/// Whether ONNX Runtime's Max, Min, Sign, ReduceMax and ReduceMin may be wrong: they take the low half of an int64
/// for a signed number. Sizes are too small for that, but a user's integers are not.
inline bool is_misordered(DType dtype) { return dtype == DType::kInt64; }
inline Wire larger(Wire x, Wire y) { return is_misordered(x->dtype) ? where(less(x, y), y, x) : op("Max", {x, y}); }
inline Wire smaller(Wire x, Wire y) { return is_misordered(x->dtype) ? where(less(x, y), x, y) : op("Min", {x, y}); }

inline Wire shape_of(Wire x) { return op("Shape", {x}); }
inline Wire size_of(Wire x) { return op("Size", {x}); }
/// The dimensions in [first, last), as a vector.
Wire dimensions(Wire x, int64_t first, int64_t last = kLastPlace);
/// A 0 in the shape is a 0.
inline Wire reshape(Wire x, Wire shape) { return op("Reshape", {x, shape}, {{"allowzero", 1}}); }
inline Wire reshape(Wire x, const List& shape) { return reshape(x, x.builder().integers(shape)); }
inline Wire as_vector(Wire x) { return reshape(x, List{-1}); }
inline Wire as_scalar(Wire x) { return reshape(x, List{}); }
inline Wire expand(Wire x, Wire shape) { return op("Expand", {x, shape}); }
Wire transpose(Wire x, List order);
/// A matrix: the axes before `axis` by the others.
Wire flatten(Wire x, int rank, int64_t axis);
Wire unsqueeze(Wire x, const List& axes);
Wire concat(Wires parts, int64_t axis = 0);
inline Wires split(Wire x, Wire sizes, size_t count, int64_t axis = 0) {
  return x.builder().add("Split", {x, sizes}, {{"axis", axis}}, std::vector(count, x->dtype));
}
/// Along one axis. The bounds are vectors of one element.
Wire slice(Wire x, Wire start, Wire end, int64_t axis = 0);
inline Wire slice(Wire x, int64_t start, int64_t end, int64_t axis = 0) {
  return slice(x, x.builder().integers({start}), x.builder().integers({end}), axis);
}
inline Wire gather(Wire x, Wire indices, int64_t axis = 0) { return op("Gather", {x, indices}, {{"axis", axis}}); }
/// An entry of a vector, as a scalar.
inline Wire entry(Wire vector, int64_t place) { return gather(vector, vector.builder().integer(place)); }

/// x, unless the bool scalar `holds` is false. Then the run fails, in a node with that name.
Wire checked(Wire x, Wire holds, std::string fault);

Wire filled(DType dtype, Wire shape, double value = 0);
/// 0, 1 and so on, up to but without the int64 scalar `stop`.
inline Wire count_to(Wire stop) { return op("Range", {number(stop, 0), stop, number(stop, 1)}); }
/// `type` is a Reduce operator. With no axes, the result is x.
Wire reduce(std::string_view type, Wire x, const List& axes, bool keep_dims = false);
inline Wire running_sum(Wire vector) { return op("CumSum", {vector, vector.builder().integer(0)}); }
/// `into`, with each element of `values` combined, by "add" or "max", where GatherElements would find it.
Wire scatter(Wire into, Wire indices, Wire values, int64_t axis, const char* reduction = "add");
/// Zeros of that shape and rank, with each slice of `values` added where Gather would find it.
Wire scatter_slices(Wire values, Wire indices, Wire shape, int rank, int axis = 0, const char* reduction = "add",
                    double start = 0);

/// first, first + 1 and so on, up to but without `last`.
List axes_between(int first, int last);

}  // namespace backflow::onnx_export
