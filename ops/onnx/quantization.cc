// ONNX's quantised numbers: integers that stand for (integer - zero point) * scale.
#include "ops/functions.h"
#include "ops/onnx/matrices.h"
#include "ops/onnx/tables.h"
#include "ops/searching.h"

namespace backflow::onnx {
namespace {

// A scale or a zero point, ready to broadcast to input 0. It is one number, or one for each place or block of the axis.
Value parameter(const Lowering& op, size_t input) {
  const Value x = op.input(0);
  const Value given = op.input(input);
  const int64_t axis = op.args.integer("axis", 1);
  const int64_t block = op.args.integer("block_size", 0);
  if (block < 0) fail("the block size cannot be {}", block);
  const Value named = axis < 0 ? plus(rank_of(x), axis) : number(op.graph, axis);
  const Value is_axis = equal(count_to(rank_of(x)), named);
  if (block == 0) return reshape(given, select(is_axis, product_of(shape_of(given)), number(op.graph, 1)));
  const Value blocks = plus(extent(x, axis), block - 1) / number(op.graph, block);
  const Value checked = expect_shape(given, select(is_axis, blocks, shape_of(x)), "a scale or zero point of blocks");
  return gather(checked, count_to(extent(x, axis)) / number(op.graph, block), axis);
}

// The nearest integers of the zero point's type. Only an explicit limit saturates in an exported model too.
Value quantized(Value steps, Value zero_point) {
  const auto limit = [&](double side) { return cast_like(scalar_like(zero_point, side), steps); };
  const Value shifted = emit(kRound, {steps}) + cast_like(zero_point, steps);
  const Value lowest = limit(-kInfinity);
  return cast_like(clamp(shifted, lowest, limit(kInfinity)), zero_point);
}

void quantize(Lowering& op) {
  const std::optional<DType> precision = element_type(op.args, "precision");
  const std::optional<DType> dtype = element_type(op.args, "output_dtype");
  if (dtype && (is_float(*dtype) || *dtype == DType::kBool)) fail("it cannot give {}", to_string(*dtype));
  const Value scale = precision ? cast(parameter(op, 1), *precision) : as_real(parameter(op, 1));
  Value zero_point = op.has_input(2) ? parameter(op, 2) : constant(op.graph, Tensor::scalar<uint8_t>(0));
  if (dtype) zero_point = cast(zero_point, *dtype);
  const Value y = quantized(cast_like(op.input(0), scale) / scale, zero_point);
  op.set(expect_shape(y, shape_of(op.input(0)), "the result"));
}

void dequantize(Lowering& op) {
  const std::optional<DType> dtype = element_type(op.args, "output_dtype");
  const Value scale = dtype ? cast(parameter(op, 1), *dtype) : parameter(op, 1);
  Value steps = cast_like(op.input(0), scale);
  if (op.has_input(2)) steps = steps - cast_like(parameter(op, 2), scale);
  op.set(expect_shape(steps * scale, shape_of(op.input(0)), "the result"));
}

// The range always holds 0. If it holds nothing else, the scale is 1.
void quantize_dynamically(Lowering& op) {
  const Value x = op.input(0);
  const Value zero = float_like(x, 0);
  const Value low = emit(kMin, {emit(kReduceMin, {x}), zero});
  const Value high = emit(kMax, {emit(kReduceMax, {x}), zero});
  const Value levels = scalar_like(x, 255);
  const Value is_flat = equal(low, high);
  const Value scale = select(is_flat, levels, high - low) / levels;
  const Value zero_point = quantized(-low / scale, constant(op.graph, Tensor::scalar<uint8_t>(0)));
  op.set(quantized(x / scale, zero_point));
  op.set(scale, 1);
  op.set(zero_point, 2);
}

// float64 holds their products exactly, whatever their type. A plan multiplies bytes as they are.
Value wide(Value x) { return cast(x, DType::kFloat64); }

// A vector of parameters for a matrix on the left has one for each row.
Value by_rows(Value parameters, Value matrix) {
  const Value one = number(matrix.graph(), 1);
  const Value is_vector = equal(rank_of(parameters), one);
  const Value applies = emit(kAnd, {is_vector, less(one, rank_of(matrix))});
  return wide(emit(kUnsqueeze, {parameters, emit(kTruePlaces, {applies}) + one}));
}

void integer_product(Lowering& op) {
  Value a = wide(op.input(0));
  Value b = wide(op.input(1));
  if (op.has_input(2)) a = a - by_rows(op.input(2), a);
  if (op.has_input(3)) b = b - wide(op.input(3));
  op.set(cast(cast(product(a, b), DType::kInt64), DType::kInt32));
}

void quantized_product(Lowering& op) {
  const Value left = wide(op.input(0));
  const Value left_steps = left - by_rows(op.input(2), left);
  const Value a = left_steps * by_rows(op.input(1), left);
  const Value right = wide(op.input(3));
  const Value right_steps = right - wide(op.input(5));
  const Value y = product(a, right_steps * wide(op.input(4)));
  const Value steps = y / wide(as_scalar(op.input(6)));
  op.set(quantized(steps, as_scalar(op.input(7))));
}

}  // namespace

OperatorTable quantization_operators() {
  static constexpr OperatorType kTable[]{
      // `saturate` concerns only 8-bit floats, which are refused.
      {.name = "QuantizeLinear",
       .doc = "(x, scale, [zero point]): x / scale, rounded, plus the zero point, and saturated.",
       .inputs = {2, 3},
       .arguments = "axis block_size output_dtype precision saturate",
       .lower = quantize},
      {.name = "DequantizeLinear",
       .doc = "(x, scale, [zero point]): (x - zero point) * scale",
       .inputs = {2, 3},
       .arguments = "axis block_size output_dtype",
       .lower = dequantize},
      {.name = "DynamicQuantizeLinear",
       .doc = "x as uint8, with the scale and the zero point that span its range.",
       .outputs = {1, 3},
       .lower = quantize_dynamically},
      {.name = "MatMulInteger",
       .doc = "(a, b, [zero point of a, [of b]]): the int32 product of the differences.",
       .inputs = {2, 4},
       .lower = integer_product},
      {.name = "QLinearMatMul",
       .doc = "(a, scale, zero point, b, scale, zero point, scale, zero point): the product, quantised again.",
       .inputs = 8,
       .lower = quantized_product},
  };
  return kTable;
}

}  // namespace backflow::onnx
