#include "ops/primitives.h"

#include <cmath>

namespace backflow {
namespace {

// A braced list would copy the argument.
Arguments only(Argument argument) {
  Arguments arguments;
  arguments.push_back(std::move(argument));
  return arguments;
}

}  // namespace

Value affine(Value x, double scale, double shift) {
  Arguments arguments;
  if (scale != 1) arguments.push_back(exact_real("scale", scale));
  if (shift != 0 || !std::signbit(shift)) arguments.push_back(exact_real("shift", shift));
  return emit(kAffine, {x}, std::move(arguments));
}

Value constant(Graph& graph, Tensor value) {
  return graph.add(kConstant, {}, only({"value", std::move(value)})).output();
}

Value integers(Graph& graph, std::span<const int64_t> values) {
  Tensor tensor = Tensor::uninitialized(DType::kInt64, {std::ssize(values)});
  std::copy(values.begin(), values.end(), tensor.mutable_data<int64_t>());
  return constant(graph, std::move(tensor));
}

Value integers(Graph& graph, std::initializer_list<int64_t> values) {
  return integers(graph, std::span(values.begin(), values.size()));
}

Value scalar_like(Value like, double value) { return emit(kScalarLike, {like}, only(exact_real("value", value))); }

Value cast(Value x, DType dtype) { return emit(kCast, {x}, only({"to", std::string(to_string(dtype))})); }

Value cast_like(Value x, Value like) { return emit(kCastLike, {x, scalar_like(like, 0)}); }

Value flatten(Value x, int64_t axis) { return emit(kFlatten, {x}, only({"axis", axis})); }

Value reduce(const Primitive& reduction, Value x, std::initializer_list<int64_t> axes, bool keep_dims) {
  return emit(reduction, {x, integers(x.graph(), axes)}, keep_dims ? only({"keep_dims", 1}) : Arguments());
}

Value matmul(Value a, Value b, bool transpose_a, bool transpose_b) {
  Arguments arguments;
  if (transpose_a) arguments.emplace_back("transpose_a", 1);
  if (transpose_b) arguments.emplace_back("transpose_b", 1);
  return emit(kMatMul, {a, b}, std::move(arguments));
}

std::vector<Value> dense_gradients(const Backward& back, size_t count) {
  Graph& graph = back.output().graph();
  std::vector<Value> inputs;
  inputs.reserve(2 * count);
  for (size_t i = 0; i < count; ++i) inputs.push_back(back.grad(i) ? back.grad(i) : graph.add(kAbsent, {}).output());
  for (size_t i = 0; i < count; ++i) inputs.push_back(shape_of(back.output(i)));
  const Values& outputs = graph.add(kDensify, inputs, {}, count).outputs;
  return {outputs.begin(), outputs.end()};
}

}  // namespace backflow
