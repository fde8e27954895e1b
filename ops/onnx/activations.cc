// ONNX's elementwise functions of one tensor. At a kink each has the gradient that PyTorch gives it.
#include "ops/functions.h"
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

Value is_positive(Value x) { return less(scalar_like(x, 0), x); }

// At a bound the gradient goes to x.
void clip(Lowering& op) {
  Value y = op.input(0);
  const auto bound = [&](size_t input, const char* name) {
    if (is_input(op, input, name, 11)) return as_scalar(op.input(input));
    return op.args.has(name) ? float_like(y, op.args.real(name)) : Value();
  };
  if (const Value low = bound(1, "min")) y = select(less(y, low), low, y);
  if (const Value high = bound(2, "max")) y = select(less(high, y), high, y);
  op.set(y);
}

// x, kept between 0 and `top`. At the bounds the gradient is 0.
Value ramp(Value x, double top) {
  const Value bound = float_like(x, top);
  return select(less_equal(bound, x), bound, emit(kRelu, {x}));
}

void hard_sigmoid(Lowering& op) {
  op.set(ramp(affine(op.input(0), op.args.real("alpha", 0.2F), op.args.real("beta", 0.5)), 1));
}

void hard_swish(Lowering& op) {
  const Value x = op.input(0);
  op.set(x * (ramp(x + 3.0, 6) / scalar_like(x, 6)));
}

// The side that is not taken gets 0 for x, so that its exponential cannot overflow into the gradient.
Value exponential_unit(Value x, double alpha, double rate = 1) {
  const Value high = is_positive(x);
  const Value low = select(high, scalar_like(x, 0), x);
  return select(high, x, emit(kExpm1, {rate == 1 ? low : low * rate}) * alpha);
}

void selu(Lowering& op) {
  const bool is_old = opset(op) < 6;
  const Value unit = exponential_unit(op.input(0), op.args.real("alpha", is_old ? 1.6732F : 1.67326319F));
  op.set(unit * op.args.real("gamma", is_old ? 1.0507F : 1.05070102F));
}

void celu(Lowering& op) {
  const double alpha = op.args.real("alpha", 1);
  if (alpha == 0) fail("alpha must not be 0");
  op.set(exponential_unit(op.input(0), alpha, 1 / alpha));
}

void leaky_relu(Lowering& op) {
  const Value x = op.input(0);
  const Value high = is_positive(x);
  op.set(select(high, x, x * op.args.real("alpha", 0.01F)));
}

// Before opset 7 there was one slope, or one for each channel.
void parametric_relu(Lowering& op) {
  const Value x = op.input(0);
  const Value slope = opset(op) >= 7 ? op.input(1) : emit(kAlign, {op.input(1), shape_of(x)}, {{"axis", 1}});
  const Value high = is_positive(x);
  op.set(select(high, x, x * slope));
}

void thresholded_relu(Lowering& op) {
  const Value x = op.input(0);
  const Value zero = scalar_like(x, 0);
  op.set(select(less(float_like(x, op.args.real("alpha", 1)), x), x, zero));
}

void shrink(Lowering& op) {
  const Value x = as_real(op.input(0));
  const Value threshold = scalar_like(x, op.args.real("lambd", 0.5));
  const double bias = op.args.real("bias", 0);
  const Value is_low = less(x, -threshold);
  const Value is_high = less(threshold, x);
  const Value zero = scalar_like(x, 0);
  const Value upper = select(is_high, x + -bias, zero);
  op.set(cast_like(select(is_low, x + bias, upper), op.input(0)));
}

void gelu(Lowering& op) { op.set(gelu_of(op.input(0), choice(op.args, "approximate", {"none", "tanh"}) == 1)); }

void swish(Lowering& op) { op.set(op.input(0) * emit(kSigmoid, {op.input(0) * op.args.real("alpha", 1)})); }

void mish(Lowering& op) { op.set(op.input(0) * emit(kTanh, {emit(kSoftplus, op.inputs())})); }

}  // namespace

OperatorTable activation_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Abs", .doc = "|x|", .primitive = &kAbs},
      {.name = "Neg", .doc = "-x", .primitive = &kNeg},
      {.name = "Sign", .doc = "-1, 0 or 1.", .primitive = &kSign},
      {.name = "Ceil", .doc = "Rounds up.", .primitive = &kCeil},
      {.name = "Floor", .doc = "Rounds down.", .primitive = &kFloor},
      {.name = "Round", .doc = "The nearest whole number; of two, the even one.", .primitive = &kRound},
      {.name = "Sqrt", .doc = "The square root.", .primitive = &kSqrt},
      {.name = "Exp", .doc = "e to the power of x.", .primitive = &kExp},
      {.name = "Log", .doc = "The natural logarithm.", .primitive = &kLog},
      {.name = "Erf", .doc = "The error function.", .primitive = &kErf},
      {.name = "Sin", .doc = "The sine.", .primitive = &kSin},
      {.name = "Cos", .doc = "The cosine.", .primitive = &kCos},
      {.name = "Tan", .doc = "The tangent.", .primitive = &kTan},
      {.name = "Asin", .doc = "The inverse sine.", .primitive = &kAsin},
      {.name = "Acos", .doc = "The inverse cosine.", .primitive = &kAcos},
      {.name = "Atan", .doc = "The inverse tangent.", .primitive = &kAtan},
      {.name = "Sinh", .doc = "The hyperbolic sine.", .primitive = &kSinh},
      {.name = "Cosh", .doc = "The hyperbolic cosine.", .primitive = &kCosh},
      {.name = "Tanh", .doc = "The hyperbolic tangent.", .primitive = &kTanh},
      {.name = "Asinh", .doc = "The inverse hyperbolic sine.", .primitive = &kAsinh},
      {.name = "Acosh", .doc = "The inverse hyperbolic cosine.", .primitive = &kAcosh},
      {.name = "Atanh", .doc = "The inverse hyperbolic tangent.", .primitive = &kAtanh},
      {.name = "Relu", .doc = "max(x, 0)", .primitive = &kRelu},
      {.name = "Sigmoid", .doc = "1 / (1 + exp(-x))", .primitive = &kSigmoid},
      {.name = "Softplus", .doc = "log(1 + exp(x))", .primitive = &kSoftplus},
      {.name = "Reciprocal",
       .doc = "1 / x",
       .lower = [](Lowering& op) { op.set(float_like(op.input(0), 1) / op.input(0)); }},
      {.name = "Softsign", .doc = "x / (1 + |x|)", .primitive = &kSoftsign},
      {.name = "Clip",
       .doc = "(x, [min, [max]]): x, kept between the bounds.",
       .inputs = {1, 3},
       .arguments = "min max",
       .lower = clip},
      {.name = "HardSigmoid",
       .doc = "alpha * x + beta, kept between 0 and 1.",
       .arguments = "alpha beta",
       .lower = hard_sigmoid},
      {.name = "HardSwish", .doc = "x times x / 6 + 0.5, which is kept between 0 and 1.", .lower = hard_swish},
      {.name = "Elu",
       .doc = "x, or alpha * (exp(x) - 1) below 0.",
       .arguments = "alpha",
       .lower = [](Lowering& op) { op.set(exponential_unit(op.input(0), op.args.real("alpha", 1))); }},
      {.name = "Selu", .doc = "gamma * Elu(x)", .arguments = "alpha gamma", .lower = selu},
      {.name = "Celu", .doc = "x, or alpha * (exp(x / alpha) - 1) below 0.", .arguments = "alpha", .lower = celu},
      {.name = "LeakyRelu", .doc = "x, or alpha * x below 0.", .arguments = "alpha", .lower = leaky_relu},
      {.name = "PRelu", .doc = "(x, slope): x, or slope * x below 0.", .inputs = 2, .lower = parametric_relu},
      {.name = "ThresholdedRelu", .doc = "x above alpha, and else 0.", .arguments = "alpha", .lower = thresholded_relu},
      {.name = "Shrink",
       .doc = "0 within `lambd` of 0, and else x moved towards 0 by `bias`.",
       .arguments = "bias lambd",
       .lower = shrink},
      {.name = "Gelu",
       .doc = "x times the normal distribution function at x, or an approximation of that by tanh.",
       .arguments = "approximate",
       .lower = gelu},
      {.name = "Swish", .doc = "x * Sigmoid(alpha * x)", .arguments = "alpha", .lower = swish},
      {.name = "Mish", .doc = "x * Tanh(Softplus(x))", .lower = mish},
  };
  return kTable;
}

}  // namespace backflow::onnx
