// ONNX's arithmetic, comparisons, logic and casts.
#include "ops/functions.h"
#include "ops/half.h"
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

// Before opset 7, only the second operand broadcasts, and its axes may start anywhere.
Value second_operand(const Lowering& op) {
  if (opset(op) >= 7) {
    if (op.args.has("broadcast") || op.args.has("axis")) fail("from opset 7 on it takes no arguments");
    return op.input(1);
  }
  if (!op.args.has("axis")) return op.input(1);
  const Value after = rank_of(op.input(0)) - number(op.graph, op.args.integer("axis"));
  return emit(kUnsqueeze, {op.input(1), count_from(rank_of(op.input(1)), after)});
}

constexpr OperatorType binary(std::string_view name, std::string_view doc, void (*lower)(Lowering&)) {
  return {.name = name, .doc = doc, .inputs = 2, .arguments = "broadcast axis", .lower = lower};
}

template <const Primitive& Function>
void in_order(Lowering& op) {
  op.set(emit(Function, {op.input(0), second_operand(op)}));
}

template <const Primitive& Function>
void swapped(Lowering& op) {
  op.set(emit(Function, {second_operand(op), op.input(0)}));
}

void power(Lowering& op) {
  const Value base = widened(op.input(0), op.input(1));
  op.set(cast_like(emit(kPow, {base, cast_like(second_operand(op), base)}), op.input(0)));
}

void exclusive_or(Lowering& op) { op.set(equal(emit(kNot, {op.input(0)}), second_operand(op))); }

void remainder(Lowering& op) {
  op.set(op.args.flag("fmod") ? emit(kMod, op.inputs()) : floored_remainder(op.input(0), op.input(1)));
}

Value folded(const Lowering& op, const Primitive& function) {
  Value result = op.input(0);
  for (const Value next : op.inputs().subspan(1)) result = emit(function, {result, next});
  return result;
}

void mean(Lowering& op) { op.set(folded(op, kAdd) / float_like(op.input(0), static_cast<double>(op.input_count()))); }

void is_infinite(Lowering& op) {
  const Value x = op.input(0);
  // Nothing equals NaN.
  const auto matches = [&](const char* flag, double infinity) {
    return equal(x, float_like(x, op.args.flag(flag, true) ? infinity : std::numeric_limits<double>::quiet_NaN()));
  };
  const Value positive = matches("detect_positive", kInfinity);
  op.set(emit(kOr, {positive, matches("detect_negative", -kInfinity)}));
}

void bitwise_not(Lowering& op) {
  op.set(emit(kBitwiseXor, {op.input(0), cast_like(number(op.graph, -1), op.input(0))}));
}

void bit_shift(Lowering& op) {
  op.args.text("direction");
  op.set(emit(choice(op.args, "direction", {"LEFT", "RIGHT"}) == 0 ? kShiftLeft : kShiftRight, op.inputs()));
}

void cast_to(Lowering& op) {
  const int64_t to = op.args.integer("to");
  if (to != kFloat16Number && to != kBfloat16Number) return op.set(cast(op.input(0), element_type(to)));
  op.set(emit(kRoundToHalf, {cast(op.input(0), DType::kFloat32)}, {{"bfloat16", to == kBfloat16Number}}));
}

void bit_cast(Lowering& op) {
  op.set(emit(kBitCast, op.inputs(), {{"to", std::string(to_string(element_type(op.args.integer("to"))))}}));
}

}  // namespace

OperatorTable elementwise_operators() {
  static constexpr OperatorType kTable[]{
      binary("Add", "x + y", in_order<kAdd>),
      binary("Sub", "x - y", in_order<kSub>),
      binary("Mul", "x * y", in_order<kMul>),
      binary("Div", "x / y. Integers round towards zero.", in_order<kDiv>),
      binary("Pow", "x to the power of y, in the element type of x.", power),
      binary("Equal", "x == y", in_order<kEqual>),
      binary("Less", "x < y", in_order<kLess>),
      binary("Greater", "x > y", swapped<kLess>),
      binary("LessOrEqual", "x <= y", in_order<kLessEqual>),
      binary("GreaterOrEqual", "x >= y", swapped<kLessEqual>),
      binary("And", "Logical conjunction.", in_order<kAnd>),
      binary("Or", "Logical disjunction.", in_order<kOr>),
      binary("Xor", "Whether just one of x and y holds.", exclusive_or),
      {.name = "Not", .doc = "Logical negation.", .primitive = &kNot},
      {.name = "Mod",
       .doc = "The remainder of x / y. It has the sign of y or, with `fmod`, of x.",
       .inputs = 2,
       .arguments = "fmod",
       .lower = remainder},
      {.name = "Sum",
       .doc = "The sum of its inputs.",
       .inputs = {1, kMany},
       .lower = [](Lowering& op) { op.set(folded(op, kAdd)); }},
      {.name = "Mean", .doc = "The mean of its inputs.", .inputs = {1, kMany}, .lower = mean},
      {.name = "Max",
       .doc = "The largest of its inputs.",
       .inputs = {1, kMany},
       .lower = [](Lowering& op) { op.set(folded(op, kMax)); }},
      {.name = "Min",
       .doc = "The smallest of its inputs.",
       .inputs = {1, kMany},
       .lower = [](Lowering& op) { op.set(folded(op, kMin)); }},
      {.name = "Where",
       .doc = "(condition, x, y): x where the condition holds, and y elsewhere.",
       .inputs = 3,
       .lower = [](Lowering& op) { op.set(select(op.input(0), op.input(1), op.input(2))); }},
      {.name = "IsNaN",
       .doc = "Whether x is not a number.",
       .lower = [](Lowering& op) { op.set(emit(kNot, {equal(op.input(0), op.input(0))})); }},
      {.name = "IsInf",
       .doc = "Whether x is infinite.",
       .arguments = "detect_negative detect_positive",
       .lower = is_infinite},
      {.name = "BitwiseAnd", .doc = "x & y", .inputs = 2, .primitive = &kBitwiseAnd},
      {.name = "BitwiseOr", .doc = "x | y", .inputs = 2, .primitive = &kBitwiseOr},
      {.name = "BitwiseXor", .doc = "x ^ y", .inputs = 2, .primitive = &kBitwiseXor},
      {.name = "BitwiseNot", .doc = "~x", .lower = bitwise_not},
      {.name = "BitShift", .doc = "x << y or x >> y", .inputs = 2, .arguments = "direction", .lower = bit_shift},
      {.name = "Identity", .doc = "Passes its input on.", .primitive = &kIdentity},
      // `saturate` and `round_mode` concern only 8-bit floats, which are refused.
      {.name = "Cast",
       .doc = "Converts to the element type `to`. A 16-bit float is rounded, and held as float32.",
       .arguments = "to saturate round_mode",
       .lower = cast_to},
      {.name = "CastLike",
       .doc = "Converts x to the element type of y.",
       .inputs = 2,
       .arguments = "saturate round_mode",
       .lower = [](Lowering& op) { op.set(cast_like(op.input(0), op.input(1))); }},
      {.name = "BitCast", .doc = "The same bits, read as the element type `to`.", .arguments = "to", .lower = bit_cast},
  };
  return kTable;
}

}  // namespace backflow::onnx
