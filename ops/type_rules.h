// What the type rules of primitives have in common. All of it copes with unknown dimensions.
#pragma once

#include <bitset>
#include <optional>

#include "graph/primitive.h"
#include "runtime/fail.h"

namespace backflow {

using AxisSet = std::bitset<Shape::kMaxRank>;

/// An axis in [0, rank), from one that may count from the end.
int checked_axis(int64_t axis, int rank);
/// The same for an integer tensor of distinct axes.
AxisSet checked_axes(const Tensor& axes, int rank);

/// The dimensions in [first, last).
Shape sub_shape(const Shape& shape, int first, int last);
Shape operator+(Shape a, const Shape& b);
Shape unknown_shape(int64_t rank);
/// A short list of integers, such as a shape or axes, held without allocating. Entries may be negative.
Shape small_integers(const Tensor& values);

inline bool dims_agree(int64_t a, int64_t b) { return a == b || a == kUnknownDim || b == kUnknownDim; }
bool shapes_agree(const Shape& a, const Shape& b);
Shape broadcast_shapes(const Shape& a, const Shape& b);

void require_float(const Inference& node, size_t input);
void require_integer(const Inference& node, size_t input, std::string_view role);
/// Inputs [0, count) have one element type.
void require_same_dtype(const Inference& node, size_t count);

/// How many entries an integer input has. Nothing if that is unknown.
std::optional<int64_t> list_length(const Inference& node, size_t input, std::string_view role);
/// The shape that an input holds. Nothing if even its rank is unknown.
std::optional<Shape> shape_operand(const Inference& node, size_t input);
/// The value of an input that must have one element. Null if it is unknown.
const Tensor* single_value(const Inference& node, size_t input, std::string_view role);

/// The output has the type of input 0.
void infer_same(Inference& node);
void infer_same_float(Inference& node);
/// Two inputs of one element type, which broadcast together.
void infer_broadcast(Inference& node);

}  // namespace backflow
