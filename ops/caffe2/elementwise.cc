// Caffe2's elementwise arithmetic, comparisons and logic.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

constexpr std::string_view kBroadcastArguments = "broadcast axis axis_str order";

int64_t legacy_axis(Args args) {
  const int64_t axis = args.integer("axis", -1);
  const std::string_view letter = args.text("axis_str", "");
  if (axis < -1) fail(R"(the argument "axis" is {}, but must not count from the end)", axis);
  if (letter.empty()) return axis;
  if (axis != -1) fail(R"(it takes "axis" or "axis_str", not both)");
  const std::string_view order = storage_order(args);
  const size_t place = letter.size() == 1 ? order.find(letter) : std::string_view::npos;
  if (place == std::string_view::npos) fail("the axis {} is not a letter of {}", quote(letter), order);
  return static_cast<int64_t>(place);
}

// With `broadcast`, Caffe2's older rule holds: input 1 matches a run of the axes of input 0.
Value second_operand(const Lowering& op) {
  const int64_t axis = legacy_axis(op.args);
  if (!op.args.flag("broadcast")) return op.input(1);
  return emit(kAlign, {op.input(1), shape_of(op.input(0))}, {{"axis", axis}});
}

template <const Primitive& Function>
void binary(Lowering& op) {
  op.set(emit(Function, {op.input(0), second_operand(op)}));
}

template <const Primitive& Function>
void mirrored(Lowering& op) {
  op.set(emit(Function, {second_operand(op), op.input(0)}));
}

void not_equal(Lowering& op) { op.set(emit(kNot, {equal(op.input(0), second_operand(op))})); }

void exclusive_or(Lowering& op) { op.set(equal(emit(kNot, {op.input(0)}), second_operand(op))); }

constexpr OperatorType broadcasting(std::string_view name, std::string_view doc, void (*lower)(Lowering&)) {
  return {.name = name, .doc = doc, .inputs = 2, .arguments = kBroadcastArguments, .lower = lower};
}

void power(Lowering& op) {
  const Value x = op.input(0);
  if (op.has_input(1) == op.args.has("exponent")) fail(R"(it takes either a second input or the argument "exponent")");
  if (op.has_input(1)) {
    return op.set(emit(kPow, {x, op.args.flag("broadcast") ? second_operand(op) : second_of_same_shape(op)}));
  }
  const double exponent = op.args.real("exponent");
  op.set(exponent == 2 ? x * x : emit(kPow, {x, float_like(x, exponent)}));
}

void modulo(Lowering& op) {
  const Value x = op.input(0);
  const int64_t divisor = op.args.integer("divisor");
  if (divisor == 0) fail("the divisor is zero");
  // A divisor that only int64 holds stays int64, so that a narrower input is refused instead of changing it.
  const Value by = divisor == static_cast<int32_t>(divisor) ? scalar_like(x, static_cast<double>(divisor))
                                                            : constant(op.graph, Tensor::scalar(divisor));
  op.set(emit(kMod, {x, by}, op.args.flag("sign_follow_divisor") ? Arguments{{"floored", 1}} : Arguments()));
}

template <const Primitive& Extremum>
void extremum(Lowering& op) {
  Value result = op.input(0);
  for (const Value next : op.inputs().subspan(1)) {
    result = emit(Extremum, {result, expect_shape(next, shape_of(op.input(0)), "each input")});
  }
  op.set(result);
}

void mean(Lowering& op) {
  const Value total = emit(kSum, op.inputs());
  op.set(total / float_like(op.input(0), static_cast<double>(op.input_count())));
}

void weighted_sum(Lowering& op) {
  if (op.input_count() % 2 != 0) fail("it takes pairs of a tensor and a weight, but has {} inputs", op.input_count());
  std::vector<Value> terms;
  for (size_t i = 0; i < op.input_count(); i += 2) terms.push_back(op.input(i) * as_scalar(op.input(i + 1)));
  op.set(emit(kSum, terms));
}

void where(Lowering& op) {
  const Value yes = op.input(1);
  const Value shape = shape_of(yes);
  const Value condition =
      op.args.flag("broadcast_on_rows")
          ? emit(kAlign, {expect_shape(op.input(0), dimension(yes, 0), "the condition"), shape}, {{"axis", 0}})
          : expect_shape(op.input(0), shape, "the condition");
  op.set(select(condition, yes, expect_shape(op.input(2), shape, "the third input")));
}

void elementwise_linear(Lowering& op) {
  const Value rows = as_rows(op.input(0), op.args.integer("axis", 1));
  const Value width = dimension(rows, 1);
  const Value scaled = rows * expect_shape(op.input(1), width, "the weight");
  op.set(reshape(scaled + expect_shape(op.input(2), width, "the bias"), shape_of(op.input(0))));
}

}  // namespace

OperatorTable elementwise_operators() {
  static constexpr OperatorType kTable[]{
      broadcasting("Add", "x + y", binary<kAdd>),
      broadcasting("Sub", "x - y", binary<kSub>),
      broadcasting("Mul", "x * y", binary<kMul>),
      broadcasting("Div", "x / y. Integers round towards zero.", binary<kDiv>),
      broadcasting("EQ", "x == y", binary<kEqual>),
      broadcasting("NE", "x != y", not_equal),
      broadcasting("LT", "x < y", binary<kLess>),
      broadcasting("LE", "x <= y", binary<kLessEqual>),
      broadcasting("GT", "x > y", mirrored<kLess>),
      broadcasting("GE", "x >= y", mirrored<kLessEqual>),
      broadcasting("And", "Logical conjunction.", binary<kAnd>),
      broadcasting("Or", "Logical disjunction.", binary<kOr>),
      broadcasting("Xor", "True where x and y differ.", exclusive_or),
      {.name = "Not", .doc = "Logical negation.", .primitive = &kNot},
      {.name = "Pow",
       .doc = "(x, [y]): x to the power of y, or of `exponent`.",
       .inputs = {1, 2},
       .arguments = "exponent broadcast axis axis_str order",
       .lower = power},
      {.name = "Mod",
       .doc = "The remainder of x / `divisor`. It has the sign of x, unless `sign_follow_divisor` is set.",
       .arguments = "divisor sign_follow_divisor",
       .lower = modulo},
      {.name = "Scale",
       .doc = "x * scale",
       .arguments = "scale",
       .lower = [](Lowering& op) { op.set(op.input(0) * op.args.real("scale", 1)); }},
      {.name = "Sum", .doc = "Adds tensors of one shape.", .inputs = {1, kMany}, .primitive = &kSum},
      {.name = "Mean", .doc = "The mean of tensors of one shape.", .inputs = {1, kMany}, .lower = mean},
      {.name = "Max", .doc = "The maximum of tensors of one shape.", .inputs = {1, kMany}, .lower = extremum<kMax>},
      {.name = "Min", .doc = "The minimum of tensors of one shape.", .inputs = {1, kMany}, .lower = extremum<kMin>},
      {.name = "WeightedSum",
       .doc = "(x0, w0, x1, w1, ...): x0 * w0 + x1 * w1 + ..., each weight being one element.",
       .inputs = {2, kMany},
       .arguments = "grad_on_w",
       .lower = weighted_sum},
      {.name = "Where",
       .doc = "(condition, x, y): x where the condition holds, and y elsewhere. `broadcast_on_rows` picks whole rows.",
       .inputs = 3,
       .arguments = "broadcast_on_rows",
       .lower = where},
      {.name = "ElementwiseLinear",
       .doc = "(x, w, b): x * w + b, where w and b are vectors over the axes from `axis` on.",
       .inputs = 3,
       .arguments = "axis",
       .lower = elementwise_linear},
      {.name = "StopGradient", .doc = "Passes a tensor on, and no gradient back.", .primitive = &kStopGradient},
      {.name = "Cast",
       .doc = "Converts to the element type `to`, a number or a name of TensorProto.DataType.",
       .arguments = "to from_type",
       .lower =
           [](Lowering& op) {
             op.set(cast(op.input(0), op.args.has("to") ? data_type(op.args, "to") : DType::kFloat32));
           }},
  };
  return kTable;
}

}  // namespace backflow::caffe2
