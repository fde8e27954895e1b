// Caffe2's operators that make a tensor from their arguments.
#include <algorithm>

#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

Shape checked_shape(Args args, std::string_view name) {
  const Shape shape(args.integers(name));
  shape.size();  // Refuses negative and overflowing dimensions.
  return shape;
}

// Checks the arguments that give the shape. Nothing if it comes from input 0.
std::optional<Shape> stated_shape(const Lowering& op) {
  const Shape shape = checked_shape(op.args, "shape");
  const bool extended = checked_shape(op.args, "extra_shape").rank() > 0;
  if (op.has_input(0)) {
    if (shape.rank() > 0) fail(R"(it takes an input or the argument "shape", not both)");
    return {};
  }
  if (extended || op.args.flag("input_as_shape")) fail(R"("extra_shape" and "input_as_shape" need an input)");
  return shape;
}

Value fill_shape(const Lowering& op) {
  if (stated_shape(op)) return integers(op.graph, op.args.integers("shape"));
  const Value shape = op.args.flag("input_as_shape") ? expect_rank(op.input(0), 1, "the shape") : shape_of(op.input(0));
  const auto extra = op.args.integers("extra_shape");
  return extra.empty() ? shape : join({shape, cast_like(integers(op.graph, extra), shape)});
}

Tensor exact_integers(std::span<const int64_t> numbers, DType dtype) {
  Tensor wide = Tensor::uninitialized(DType::kInt64, {std::ssize(numbers)});
  std::copy(numbers.begin(), numbers.end(), wide.mutable_data<int64_t>());
  Tensor narrow = wide.cast(dtype);
  const Tensor kept = narrow.cast(DType::kInt64);
  const auto lost = std::mismatch(numbers.begin(), numbers.end(), kept.data<int64_t>()).first;
  if (lost != numbers.end() && dtype != DType::kBool) fail("{} cannot hold the value {}", to_string(dtype), *lost);
  return narrow;
}

Tensor fill_value(Args args) {
  const Argument* value = args.find("value");
  const bool is_integer = value != nullptr && std::holds_alternative<int64_t>(value->value);
  const DType dtype = args.has("dtype") ? data_type(args, "dtype") : is_integer ? DType::kInt64 : DType::kFloat32;
  if (is_float(dtype)) return Tensor::full(dtype, {}, args.real("value", 0));
  return exact_integers(std::array{args.integer("value", 0)}, dtype).reshaped({});
}

void constant_fill(Lowering& op) {
  // Caffe2's RMSProp builder misspells `value`, which is harmless only because it means the default.
  if (op.args.has("values") && (op.args.has("value") || op.args.real("values") != 0)) {
    fail(R"(it has no argument "values". Did you mean "value"?)");
  }
  const Value stated = constant(op.graph, fill_value(op.args));
  const Value value = op.has_input(1) ? emit(kCastLike, {as_scalar(op.input(1)), stated}) : stated;
  op.set(stated_shape(op) == Shape() ? value : broadcast(value, fill_shape(op)));
}

Tensor given_bytes(Args args) {
  const std::span<const std::string> texts = args.texts("values");
  if (texts.size() != 1) fail(R"(the argument "values" must hold one string, not {})", texts.size());
  return Tensor::from<uint8_t>({std::ssize(texts[0])}, {texts[0].begin(), texts[0].end()});
}

Tensor given_values(Args args, DType dtype) {
  if (!is_float(dtype)) return exact_integers(args.integers("values"), dtype);
  const auto numbers = args.reals("values");
  Tensor values = Tensor::uninitialized(DType::kFloat32, {std::ssize(numbers)});
  std::copy(numbers.begin(), numbers.end(), values.mutable_data<float>());
  return values.cast(dtype);
}

template <DType Default>
void given_fill(Lowering& op) {
  // Only the float form reads `dtype` in Caffe2.
  const DType dtype = op.args.has("dtype") ? data_type(op.args, "dtype") : Default;
  if (Default != DType::kFloat32 && dtype != Default) fail("it makes {}, not {}", to_string(Default), to_string(dtype));
  const Tensor values = Default == DType::kUint8 ? given_bytes(op.args) : given_values(op.args, dtype);
  const std::optional<Shape> shape = stated_shape(op);
  if (!shape) return op.set(reshape(constant(op.graph, values), fill_shape(op)));
  if (shape->size() != values.size()) {
    fail("the shape {} needs {} values, but {} are given", to_string(*shape), shape->size(), values.size());
  }
  op.set(constant(op.graph, values.reshaped(*shape)));
}

Value draw(const Lowering& op, const Primitive& distribution, Value shape, DType dtype = DType::kFloat32) {
  return emit(distribution, {op.random_key(), shape, constant(op.graph, Tensor::zeros(dtype, {}))});
}

struct Interval {
  Value low;
  Value high;
  Value shape;
};

// As in Caffe2, bounds that are inputs and in the wrong order give a tensor with no rows.
Interval interval_from_inputs(const Lowering& op) {
  if (op.input_count() != 3) fail("it takes 0, 1 or 3 inputs, but has {}", op.input_count());
  if (op.args.has("min") || op.args.has("max")) fail("it takes the bounds as inputs or as arguments, not both");
  const Value low = as_scalar(op.input(1));
  const Value high = as_scalar(op.input(2));
  const Value shape = fill_shape(op);
  const Value axes = count_to(shape_of(shape));
  const Value emptied = emit(kAnd, {less(high, low), equal(axes, scalar_like(axes, 0))});
  return {low, high, select(emptied, scalar_like(shape, 0), shape)};
}

void require_order(double low, double high) {
  if (!(low <= high)) fail(R"("min" is {}, which is above "max", {})", low, high);
}

void uniform_fill(Lowering& op) {
  if (op.has_input(1)) {
    const auto [low, high, shape] = interval_from_inputs(op);
    return op.set(emit(kRandomUniform, {op.random_key(), shape, scalar_like(low, 0)}) * (high - low) + low);
  }
  const double low = op.args.real("min", 0);
  const double high = op.args.real("max", 1);
  require_order(low, high);
  op.set(affine(draw(op, kRandomUniform, fill_shape(op)), high - low, low));
}

Interval integer_interval(const Lowering& op) {
  if (op.has_input(1)) return interval_from_inputs(op);
  const auto bound = [&](const char* name, int64_t fallback) {
    return exact_integers(std::array{op.args.integer(name, fallback)}, DType::kInt32).reshaped({});
  };
  const Tensor low = bound("min", 0);
  const Tensor high = bound("max", 1);
  require_order(low.item<double>(), high.item<double>());
  return {constant(op.graph, low), constant(op.graph, high), fill_shape(op)};
}

void uniform_int_fill(Lowering& op) {
  const Interval interval = integer_interval(op);
  const Value low = cast(interval.low, DType::kFloat64);
  const Value count = cast(interval.high, DType::kFloat64) - low + 1.0;
  op.set(cast(emit(kFloor, {draw(op, kRandomUniform, interval.shape, DType::kFloat64) * count}) + low, DType::kInt32));
}

void gaussian_fill(Lowering& op) {
  const double deviation = op.args.real("std", 1);
  if (!(deviation >= 0)) fail(R"(the argument "std" is {}, but must not be negative)", deviation);
  op.set(affine(draw(op, kRandomNormal, fill_shape(op)), deviation, op.args.real("mean", 0)));
}

// The root of `gain` over the product of all dimensions but one.
Value fan_scale(Value shape, int64_t left_out, double gain) {
  const Value size = cast(emit(kReduceProd, {shape}), DType::kFloat32);
  const Value extent = cast(as_scalar(emit(kExtents, {shape}, {{"axis", left_out}})), DType::kFloat32);
  return emit(kSqrt, {extent * gain / size});
}

void xavier_fill(Lowering& op) {
  const Value shape = fill_shape(op);
  const Value unit = affine(draw(op, kRandomUniform, shape), 2, -1);
  op.set(unit * fan_scale(shape, 0, 3));
}

void msra_fill(Lowering& op) {
  const Value shape = fill_shape(op);
  const Value unit = draw(op, kRandomNormal, shape);
  op.set(unit * fan_scale(shape, 1, 2));
}

// Caffe2 counts the steps in the element type. For integers it rounds that count up only if they rise.
void range(Lowering& op) {
  const Value stop = as_scalar(op.input(op.has_input(1) ? 1 : 0));
  if (!op.has_input(1)) return op.set(count_to(stop));
  const Value start = as_scalar(op.input(0));
  const Value step = op.has_input(2) ? as_scalar(op.input(2)) : scalar_like(stop, 1);
  const Value distance = stop - start;
  const Value steps = distance / step;
  const Value of_integers = emit(kNot, {holds_floats(stop)});
  const Value falls_short = emit(kAnd, {of_integers, less(steps * step, distance)});
  op.set(count_to(steps + cast_like(falls_short, stop)) * step + start);
}

template <DType Default>
constexpr OperatorType given(std::string_view name) {
  return {.name = name,
          .doc = "A tensor that holds `values`.",
          .inputs = {0, 1},
          .arguments = "values dtype shape extra_shape input_as_shape",
          .lower = given_fill<Default>};
}

bool always(Args /*args*/) { return true; }

}  // namespace

OperatorTable fill_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "ConstantFill",
       .doc =
           "([like, [value]]): `value` everywhere. Every fill has the shape `shape`, or else that of its input (with "
           "`input_as_shape`, the one that its input holds) followed by `extra_shape`.",
       .inputs = {0, 2},
       .arguments = "value dtype shape extra_shape input_as_shape values",
       .lower = constant_fill},
      given<DType::kFloat32>("GivenTensorFill"),
      given<DType::kFloat64>("GivenTensorDoubleFill"),
      given<DType::kBool>("GivenTensorBoolFill"),
      given<DType::kUint8>("GivenTensorByteStringToUInt8Fill"),
      given<DType::kInt16>("GivenTensorInt16Fill"),
      given<DType::kInt32>("GivenTensorIntFill"),
      given<DType::kInt64>("GivenTensorInt64Fill"),
      {.name = "GivenTensorStringFill",
       .doc = "Leaves its output unset, since no tensor holds strings. Init nets carry labels so, which no operator "
              "reads.",
       .inputs = 0,
       .arguments = "values shape",
       .primitive = &kUnset},
      {.name = "UniformFill",
       .doc = "([like, [min, max]]): floats drawn evenly between `min` and `max`.",
       .inputs = {0, 3},
       .arguments = "min max shape extra_shape input_as_shape",
       .lower = uniform_fill,
       .is_random = always},
      {.name = "UniformIntFill",
       .doc = "([like, [min, max]]): int32 drawn evenly from `min` to `max`, both included.",
       .inputs = {0, 3},
       .arguments = "min max shape extra_shape input_as_shape",
       .lower = uniform_int_fill,
       .is_random = always},
      {.name = "GaussianFill",
       .doc = "Normal draws with that `mean` and `std`.",
       .inputs = {0, 1},
       .arguments = "mean std shape extra_shape input_as_shape",
       .lower = gaussian_fill,
       .is_random = always},
      {.name = "XavierFill",
       .doc = "Even draws with the variance 1 / n, where n is the product of all dimensions but the first.",
       .inputs = {0, 1},
       .arguments = "shape extra_shape input_as_shape",
       .lower = xavier_fill,
       .is_random = always},
      {.name = "MSRAFill",
       .doc = "Normal draws with the variance 2 / n, where n is the product of all dimensions but the second.",
       .inputs = {0, 1},
       .arguments = "shape extra_shape input_as_shape",
       .lower = msra_fill,
       .is_random = always},
      {.name = "Range",
       .doc = "([start], stop, [step]): start, start + step and so on, up to but without stop.",
       .inputs = {1, 3},
       .lower = range},
  };
  return kTable;
}

}  // namespace backflow::caffe2
