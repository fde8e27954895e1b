// Functions of bits, and the choice of a type to compute in.
#include "ops/functions.h"

#include <cstring>

#include "kernels/elementwise_loops.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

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

template <const auto& Function>
constexpr Primitive bit_function(std::string_view name, std::string_view doc, void (*infer)(Inference&),
                                 std::string_view onnx = {}) {
  return {.name = name,
          .doc = doc,
          .inputs = 2,
          .traits = kElementwise | kBroadcasts,
          .infer = infer,
          .reference = [](Evaluation& node) { combine_bits(node, Function); },
          .loop = kernels::on_integers<Function>,
          .onnx = onnx};
}

constexpr auto kBothBits = [](uint64_t x, uint64_t y) { return x & y; };
constexpr auto kEitherBit = [](uint64_t x, uint64_t y) { return x | y; };
constexpr auto kOnlyOneBit = [](uint64_t x, uint64_t y) { return x ^ y; };
constexpr auto kMovedUp = [](uint64_t x, uint64_t y) { return y < 64 ? x << y : 0; };
constexpr auto kMovedDown = [](uint64_t x, uint64_t y) { return y < 64 ? x >> y : 0; };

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

constinit const Primitive kBitwiseAnd = bit_function<kBothBits>("BitwiseAnd", "x & y", infer_bitwise, "BitwiseAnd");
constinit const Primitive kBitwiseOr = bit_function<kEitherBit>("BitwiseOr", "x | y", infer_bitwise, "BitwiseOr");
constinit const Primitive kBitwiseXor = bit_function<kOnlyOneBit>("BitwiseXor", "x ^ y", infer_bitwise, "BitwiseXor");
constinit const Primitive kShiftLeft = bit_function<kMovedUp>("ShiftLeft", "x << y, unsigned.", infer_shift);
constinit const Primitive kShiftRight = bit_function<kMovedDown>("ShiftRight", "x >> y, unsigned.", infer_shift);

constinit const Primitive kBitCast{
    .name = "BitCast",
    .doc = "The same bits, read as the element type `to`, which has the same size.",
    .arguments = "to",
    .infer = infer_bit_cast,
    .reference = cast_bits,
    .loop = [](DType from,
               DType to) { return (to == DType::kBool ? kernels::cast_function : kernels::copy_function)(from, to); },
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
    .vector = kernels::cast_function,
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, emit(kCastGradient, {back.grad(), back.input(0)})); },
    .decompose = [](const Node& node,
                    const Inference& types) { return std::vector{cast(node.inputs[0], types.output().dtype)}; },
};

PrimitiveTable function_primitives() {
  static constexpr std::array kTable{&kBitwiseAnd, &kBitwiseOr, &kBitwiseXor, &kShiftLeft,
                                     &kShiftRight, &kBitCast,   &kWiden};
  return kTable;
}

}  // namespace backflow
