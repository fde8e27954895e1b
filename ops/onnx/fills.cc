// ONNX's operators that make new tensors: constants, patterns and random numbers.
#include <bit>

#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

template <class T>
Tensor vector_of(std::span<const T> values) {
  return Tensor::from<T>({std::ssize(values)}, {values.begin(), values.end()});
}

Tensor constant_value(Args args) {
  if (args.all().size() != 1) fail("it takes exactly one argument, but has {}", args.all().size());
  const std::string& name = args.all()[0].name;
  if (name == "value_int") return Tensor::scalar(args.integer(name));
  if (name == "value_float") return Tensor::scalar(static_cast<float>(args.real(name)));
  if (name == "value_ints") return vector_of(args.integers(name));
  if (name == "value_floats") return vector_of(args.reals(name));
  if (name.starts_with("value_string")) fail("the element type string is not supported");
  return args.tensor(name);
}

void constant_of_shape(Lowering& op) {
  const Tensor value = op.args.has("value") ? op.args.tensor("value") : Tensor::scalar(0.0F);
  if (value.size() != 1) fail("the value must be one element, not {}", describe(value));
  op.set(broadcast(constant(op.graph, value.reshaped({})), op.input(0)));
}

// A scalar of the element type `dtype`, or else of the input's, or else of float32.
Value result_like(const Lowering& op) {
  const std::optional<DType> dtype = element_type(op.args, "dtype");
  if (!dtype && op.has_input(0)) return scalar_like(op.input(0), 0);
  return constant(op.graph, Tensor::zeros(dtype.value_or(DType::kFloat32), {}));
}

void eye_like(Lowering& op) {
  const Value x = expect_rank(op.input(0), 2, "the input");
  const Value diagonals = positions(x, 1) - positions(x, 0);
  op.set(cast_like(equal(diagonals, number(op.graph, op.args.integer("k", 0))), result_like(op)));
}

void one_hot(Lowering& op) {
  const int64_t axis = op.args.integer("axis", -1);
  const Value depth = as_count(op.input(1));
  Value indices = unsqueeze(cast(op.input(0), DType::kInt64), axis);
  if (opset(op) >= 11) indices = select(less(indices, number(op.graph, 0)), indices + depth, indices);
  const Value classes = count_to(require(depth, less(number(op.graph, 0), depth), "the depth must be positive"));
  const Value values = expect_shape(op.input(2), integers(op.graph, {2}), "the values");
  const Value is_hot = equal(indices, along(classes, indices, axis));
  const Value on = gather(values, number(op.graph, 1));
  op.set(select(is_hot, on, gather(values, number(op.graph, 0))));
}

// An operator's own seed takes the place of the net's. The count of draws still moves on, so each run differs.
Value key_of(const Lowering& op) {
  if (!op.args.has("seed")) return op.random_key();
  const Value seed = integers(op.graph, {std::bit_cast<int64_t>(double{static_cast<float>(op.args.real("seed"))})});
  return join({seed, gather(op.random_key(), integers(op.graph, {1}))});
}

Value draw(const Lowering& op, const Primitive& distribution, Value like) {
  if (!op.has_input(0) && !op.args.has("shape")) fail("the argument \"shape\" is missing");
  const Value shape = op.has_input(0) ? shape_of(op.input(0)) : integers(op.graph, op.args.integers("shape"));
  return emit(distribution, {key_of(op), shape, like});
}

void random_uniform(Lowering& op) {
  const double low = op.args.real("low", 0);
  op.set(affine(draw(op, kRandomUniform, result_like(op)), op.args.real("high", 1) - low, low));
}

void random_normal(Lowering& op) {
  op.set(affine(draw(op, kRandomNormal, result_like(op)), op.args.real("scale", 1), op.args.real("mean", 0)));
}

void bernoulli(Lowering& op) {
  const Value happens = less(draw(op, kRandomUniform, scalar_like(op.input(0), 0)), op.input(0));
  op.set(cast_like(happens, result_like(op)));
}

constexpr OperatorType random(std::string_view name, std::string_view doc, int inputs, std::string_view arguments,
                              void (*lower)(Lowering&)) {
  return {.name = name, .doc = doc, .inputs = inputs, .arguments = arguments, .lower = lower, .is_random = [](Args) {
            return true;
          }};
}

}  // namespace

OperatorTable fill_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Constant",
       .doc = "The value of its one argument.",
       .inputs = 0,
       .arguments = "value sparse_value value_int value_ints value_float value_floats value_string value_strings",
       .lower = [](Lowering& op) { op.set(constant(op.graph, constant_value(op.args))); }},
      {.name = "ConstantOfShape",
       .doc = "A tensor of the given shape, filled with `value`.",
       .arguments = "value",
       .lower = constant_of_shape},
      // `stash_type` concerns only 16-bit floats, which are refused.
      {.name = "Range",
       .doc = "(start, limit, delta): start, start + delta and so on, up to but without the limit.",
       .inputs = 3,
       .arguments = "stash_type",
       .primitive = &kRange},
      {.name = "EyeLike",
       .doc = "A matrix of the input's shape, with ones on the diagonal `k`.",
       .arguments = "dtype k",
       .lower = eye_like},
      {.name = "OneHot",
       .doc = "(indices, depth, values): along a new `axis`, the second value at the index and the first elsewhere.",
       .inputs = 3,
       .arguments = "axis",
       .lower = one_hot},
      random("RandomUniform", "Uniform between `low` and `high`.", 0, "dtype high low seed shape", random_uniform),
      random("RandomUniformLike", "As RandomUniform, in the input's shape.", 1, "dtype high low seed", random_uniform),
      random("RandomNormal", "Normal, with that `mean` and `scale`.", 0, "dtype mean scale seed shape", random_normal),
      random("RandomNormalLike", "As RandomNormal, in the input's shape.", 1, "dtype mean scale seed", random_normal),
      random("Bernoulli", "1 with the given probabilities, and else 0.", 1, "dtype seed", bernoulli),
  };
  return kTable;
}

}  // namespace backflow::onnx
