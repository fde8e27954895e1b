// The core primitives, and shorthand for using them in gradient rules and lowerings. Each is defined, with its
// documentation, in the file of its family under primitives/ or, if it has a vector kernel, under vectorized/.
#pragma once

#include <span>
#include <vector>

#include "graph/primitive.h"

namespace backflow {

using PrimitiveTable = std::span<const Primitive* const>;

PrimitiveTable arithmetic_primitives();
extern const Primitive kNeg, kAbs, kSign, kAffine, kAdd, kSub, kMul, kDiv, kMod, kMax, kMin, kSqrt, kFloor, kCeil,
    kRound;

PrimitiveTable exponential_primitives();
extern const Primitive kExp, kExpm1, kLog, kPow, kErf;

PrimitiveTable trigonometric_primitives();
extern const Primitive kSin, kCos;

PrimitiveTable activation_primitives();
extern const Primitive kRelu, kReluGradient, kTanh, kTanhGradient, kSigmoid, kSigmoidGradient, kSoftplus, kNormalCdf,
    kSoftsign, kSaturate;

PrimitiveTable logic_primitives();
extern const Primitive kEqual, kLess, kLessEqual, kNot, kAnd, kOr, kSelect;

PrimitiveTable unary_primitives();
extern const Primitive kIdentity, kStopGradient, kCast, kCastLike, kCastGradient;

PrimitiveTable shape_primitives();
extern const Primitive kConstant, kScalarLike, kShape, kReshape, kFlatten, kSqueeze, kUnsqueeze, kBroadcast, kTranspose,
    kRange;

PrimitiveTable slicing_primitives();
extern const Primitive kConcat, kSplit, kExtents, kSlice, kUnslice;

PrimitiveTable reduction_primitives();
extern const Primitive kSumTo, kReduceSum, kReduceMean, kReduceMax, kReduceMin, kReduceProd, kProductOfOthers, kArgMax;

PrimitiveTable indexing_primitives();
extern const Primitive kGather, kScatterAdd, kGatherElements, kScatterAddElements;

PrimitiveTable matrix_primitives();
extern const Primitive kMatMul, kLinear;

PrimitiveTable softmax_primitives();
extern const Primitive kSoftmax, kLogSoftmax, kSoftmaxGradient;

PrimitiveTable random_primitives();
extern const Primitive kNextRandom, kRandomUniform, kRandomNormal, kDropoutMask;

PrimitiveTable adjoint_primitives();
extern const Primitive kAbsent, kSum, kSeed, kGradientOf, kDensify, kAlias, kAbsentIfUnset, kUnset, kNewTape, kPush,
    kPop, kNotEmpty;

PrimitiveTable update_primitives();
extern const Primitive kZerosIfUnset, kIncrement, kSgdUpdate, kMomentumUpdate, kAdagradUpdate, kAdamUpdate;

/// Whether the node's output is its first input, unless a check fails.
inline bool passes_on(const Node& node) {
  return node.primitive->has(kPassesOn) || (node.primitive->has(kAddsUp) && node.inputs.size() == 1);
}

inline Value operator-(Value x) { return emit(kNeg, {x}); }
inline Value operator+(Value x, Value y) { return emit(kAdd, {x, y}); }
inline Value operator-(Value x, Value y) { return emit(kSub, {x, y}); }
inline Value operator*(Value x, Value y) { return emit(kMul, {x, y}); }
inline Value operator/(Value x, Value y) { return emit(kDiv, {x, y}); }
/// x * scale + shift, for floats.
Value affine(Value x, double scale, double shift = -0.0);
inline Value operator*(Value x, double scale) { return affine(x, scale); }
inline Value operator+(Value x, double shift) { return affine(x, 1, shift); }

inline Value less(Value x, Value y) { return emit(kLess, {x, y}); }
inline Value equal(Value x, Value y) { return emit(kEqual, {x, y}); }
inline Value select(Value condition, Value yes, Value no) { return emit(kSelect, {yes, no, condition}); }

Value constant(Graph& graph, Tensor value);
/// An int64 vector, as shapes and lists of axes are.
Value integers(Graph& graph, std::span<const int64_t> values);
Value integers(Graph& graph, std::initializer_list<int64_t> values);
/// A scalar with the element type of `like`.
Value scalar_like(Value like, double value);
Value cast(Value x, DType dtype);
Value cast_like(Value x, Value like);

inline Value shape_of(Value x) { return emit(kShape, {x}); }
inline Value reshape(Value x, Value shape) { return emit(kReshape, {x, shape}); }
inline Value broadcast(Value x, Value shape) { return emit(kBroadcast, {x, shape}); }
inline Value sum_to(Value x, Value shape) { return emit(kSumTo, {x, shape}); }
/// A matrix: the axes before `axis` by the others.
Value flatten(Value x, int64_t axis);
/// Applies a Reduce primitive.
Value reduce(const Primitive& reduction, Value x, std::initializer_list<int64_t> axes, bool keep_dims = false);
Value matmul(Value a, Value b, bool transpose_a = false, bool transpose_b = false);
/// x times the normal distribution function at x, or the usual approximation of that by tanh.
Value gelu_of(Value x, bool by_tanh);

/// For the rule of a primitive that broadcasts. It asks for the input's shape, not the tensor, so that a loop need not
/// save an input just to measure it.
inline void give_summed(Backward& back, size_t i, Value gradient) {
  back.give(i, sum_to(gradient, shape_of(back.input(i))));
}

/// For the rule of a primitive with several float outputs: the gradients of the first `count`, with zeros in place of
/// those that are missing, unless all are.
std::vector<Value> dense_gradients(const Backward& back, size_t count);

}  // namespace backflow
