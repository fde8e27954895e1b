// Trigonometry, rounding and bits.
#include "ops/functions.h"

#include <cmath>
#include <cstring>

#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

// ONNX has each of these under the same name.
template <double (*Function)(double)>
constexpr Primitive real_function(std::string_view name, std::string_view doc, void (*gradient)(Backward&)) {
  return {.name = name,
          .doc = doc,
          .traits = kElementwise,
          .infer = infer_same_float,
          .reference = of_reals<Function>,
          .gradient = gradient,
          .onnx = name};
}

// As a product, which stays accurate near 1 and -1.
Value one_less_square(Value x) { return affine(x, -1, 1) * (x + 1.0); }
Value square_plus_one(Value x) { return x * x + 1.0; }
Value root(Value x) { return emit(kSqrt, {x}); }

void infer_bitwise(Inference& node) {
  require_integer(node, 0, "operands");
  infer_broadcast(node);
}

void infer_shift(Inference& node) {
  if (node.dtype(0) < DType::kUint8 || node.dtype(0) > DType::kUint64) {
    fail("it takes unsigned integers, not {}", to_string(node.input(0)));
  }
  infer_bitwise(node);
}

void combine_bits(Evaluation& node, uint64_t (*function)(uint64_t, uint64_t)) {
  const Elements<uint64_t> x(broadcast_to(node.input(0), node.shape()));
  const Elements<uint64_t> y(broadcast_to(node.input(1), node.shape()));
  Result<uint64_t> result(node.shape());
  for (int64_t i = 0; i < result.size(); ++i) result[i] = function(x[i], y[i]);
  node.set(result);
}

template <uint64_t (*Function)(uint64_t, uint64_t)>
constexpr Primitive bit_function(std::string_view name, std::string_view doc, void (*infer)(Inference&),
                                 std::string_view onnx = {}) {
  return {.name = name,
          .doc = doc,
          .inputs = 2,
          .traits = kElementwise | kBroadcasts,
          .infer = infer,
          .reference = [](Evaluation& node) { combine_bits(node, Function); },
          .onnx = onnx};
}

uint64_t both(uint64_t x, uint64_t y) { return x & y; }
uint64_t either(uint64_t x, uint64_t y) { return x | y; }
uint64_t only_one(uint64_t x, uint64_t y) { return x ^ y; }
uint64_t moved_up(uint64_t x, uint64_t y) { return y < 64 ? x << y : 0; }
uint64_t moved_down(uint64_t x, uint64_t y) { return y < 64 ? x >> y : 0; }

void infer_bit_cast(Inference& node) {
  const DType to = node.args.dtype("to");
  if (size_of(to) != size_of(node.dtype(0))) {
    fail("{} and {} differ in size", to_string(node.dtype(0)), to_string(to));
  }
  node.set(to, node.shape(0));
}

void cast_bits(Evaluation& node) {
  const Tensor& x = node.input(0);
  const DType to = node.args.dtype("to");
  if (to == DType::kBool || x.size() == 0) return pass_on(node);  // A bool must hold 0 or 1.
  Tensor result = Tensor::uninitialized(to, x.shape());
  std::memcpy(result.mutable_bytes(), x.bytes(), x.byte_size());
  node.set(result);
}

}  // namespace

constinit const Primitive kTan = real_function<std::tan>(
    "Tan", "The tangent.", [](Backward& back) { back.give(0, back.grad() * square_plus_one(back.output())); });

constinit const Primitive kAsin = real_function<std::asin>("Asin", "The inverse sine.", [](Backward& back) {
  back.give(0, back.grad() / root(one_less_square(back.input(0))));
});

constinit const Primitive kAcos = real_function<std::acos>("Acos", "The inverse cosine.", [](Backward& back) {
  back.give(0, -(back.grad() / root(one_less_square(back.input(0)))));
});

constinit const Primitive kAtan = real_function<std::atan>(
    "Atan", "The inverse tangent.", [](Backward& back) { back.give(0, back.grad() / square_plus_one(back.input(0))); });

constinit const Primitive kSinh = real_function<std::sinh>(
    "Sinh", "The hyperbolic sine.", [](Backward& back) { back.give(0, back.grad() * emit(kCosh, {back.input(0)})); });

constinit const Primitive kCosh = real_function<std::cosh>(
    "Cosh", "The hyperbolic cosine.", [](Backward& back) { back.give(0, back.grad() * emit(kSinh, {back.input(0)})); });

constinit const Primitive kAsinh =
    real_function<std::asinh>("Asinh", "The inverse hyperbolic sine.",
                              [](Backward& back) { back.give(0, back.grad() / emit(kCosh, {back.output()})); });

constinit const Primitive kAcosh = real_function<std::acosh>(
    "Acosh", "The inverse hyperbolic cosine.",
    [](Backward& back) { back.give(0, back.grad() / root(back.input(0) + -1.0) / root(back.input(0) + 1.0)); });

constinit const Primitive kAtanh =
    real_function<std::atanh>("Atanh", "The inverse hyperbolic tangent.",
                              [](Backward& back) { back.give(0, back.grad() / one_less_square(back.input(0))); });

constinit const Primitive kRound =
    real_function<std::nearbyint>("Round", "The nearest whole number; of two, the even one.", nullptr);

constinit const Primitive kBitwiseAnd = bit_function<both>("BitwiseAnd", "x & y", infer_bitwise, "BitwiseAnd");
constinit const Primitive kBitwiseOr = bit_function<either>("BitwiseOr", "x | y", infer_bitwise, "BitwiseOr");
constinit const Primitive kBitwiseXor = bit_function<only_one>("BitwiseXor", "x ^ y", infer_bitwise, "BitwiseXor");
constinit const Primitive kShiftLeft = bit_function<moved_up>("ShiftLeft", "x << y, unsigned.", infer_shift);
constinit const Primitive kShiftRight = bit_function<moved_down>("ShiftRight", "x >> y, unsigned.", infer_shift);

constinit const Primitive kBitCast{
    .name = "BitCast",
    .doc = "The same bits, read as the element type `to`, which has the same size.",
    .arguments = "to",
    .infer = infer_bit_cast,
    .reference = cast_bits,
};

// Lowerings know no types, so this is how they choose one. On scalars it is folded away.
constinit const Primitive kWiden{
    .name = "Widen",
    .doc = "(x, other): x, but as float64 if it holds integers and the other holds floats.",
    .inputs = 2,
    .infer =
        [](Inference& node) {
          const bool widens = !is_float(node.dtype(0)) && is_float(node.dtype(1));
          node.set(widens ? DType::kFloat64 : node.dtype(0), node.shape(0));
        },
    .reference = pass_on,
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, emit(kCastGradient, {back.grad(), back.input(0)})); },
    .decompose = [](const Node& node,
                    const Inference& types) { return std::vector{cast(node.inputs[0], types.output().dtype)}; },
};

PrimitiveTable function_primitives() {
  static constexpr std::array kTable{&kTan,        &kAsin,      &kAcos,       &kAtan,    &kSinh,       &kCosh,
                                     &kAsinh,      &kAcosh,     &kAtanh,      &kRound,   &kBitwiseAnd, &kBitwiseOr,
                                     &kBitwiseXor, &kShiftLeft, &kShiftRight, &kBitCast, &kWiden};
  return kTable;
}

}  // namespace backflow
