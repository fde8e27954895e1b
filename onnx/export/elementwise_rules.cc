// Rules for elementwise primitives.
#include "onnx/export/known_sizes.h"
#include "onnx/export/rules.h"
#include "ops/fitting.h"

namespace backflow::onnx_export {
namespace {

void pass_on(Translation& node) { node.set(node.input(0)); }

void convert(Translation& node) { node.set(cast(node.input(0), node.output().dtype)); }

void scale_and_shift(Translation& node) {
  node.set(node.input(0) * node.args.real("scale", 1) + node.args.real("shift", 0));
}

// ONNX Runtime has the next two for float32 only.
void cosine(Translation& node) {
  const Wire x = node.input(0);
  if (x->dtype == DType::kFloat32) return node.set(op("Cos", {x}));
  const Wire half = op("Sin", {x * 0.5});
  node.set(1 - half * half * 2);
}

void softplus(Translation& node) {
  const Wire x = node.input(0);
  if (x->dtype == DType::kFloat32) return node.set(op("Softplus", {x}));
  node.set(op("Relu", {x}) + op("Log", {op("Exp", {-op("Abs", {x})}) + 1}));
}

void rectify(Translation& node) {
  const Wire x = node.input(0);
  node.set(is_float(x->dtype) ? op("Relu", {x}) : at_least(x, 0));
}

void modulo(Translation& node) {
  const Wire x = node.input(0);
  const Wire y = node.input(1);
  const bool floored = node.args.flag("floored");
  // ONNX Runtime takes the truncated remainder of integers in doubles, which loses digits.
  if (!is_float(x->dtype)) return node.set(floored ? op("Mod", {x, y}) : x - x / y * y);
  const Wire rest = op("Mod", {x, y}, {{"fmod", 1}});
  if (!floored) return node.set(rest);
  node.set(where(less(op("Sign", {rest}) * y, number(y, 0)), rest + y, rest));
}

void add_all(Translation& node) {
  Wire total = node.input(0);
  for (size_t i = 1; i < node.input_count(); ++i) total = total + node.input(i);
  node.set(total);
}

void relu_gradient(Translation& node) { node.set(where(is_positive(node.input(1)), node.input(0), 0)); }
void tanh_gradient(Translation& node) { node.set(node.input(0) * (1 - node.input(1) * node.input(1))); }
void sigmoid_gradient(Translation& node) { node.set(node.input(0) * node.input(1) * (1 - node.input(1))); }
void choose(Translation& node) { node.set(where(node.input(2), node.input(0), node.input(1))); }

constexpr Rule kElementwiseRules[]{
    {kStopGradient, pass_on},
    {kSeed, pass_on},
    {kKnownSizes, pass_on},
    {kExpectShape, pass_on},
    {kRequire, pass_on},
    {kCast, convert},
    {kCastLike, convert},
    {kCastGradient, convert},
    {kNeg, "Neg"},
    {kAbs, "Abs"},
    {kSign, "Sign"},
    {kFloor, "Floor"},
    {kCeil, "Ceil"},
    {kAffine, scale_and_shift},
    {kExp, "Exp"},
    {kLog, "Log"},
    {kSqrt, "Sqrt"},
    {kSin, "Sin"},
    {kCos, cosine},
    {kTanh, "Tanh"},
    {kSigmoid, "Sigmoid"},
    {kErf, "Erf"},
    {kSoftplus, softplus},
    {kRelu, rectify},
    {kNot, "Not"},
    {kAdd, "Add"},
    {kSum, add_all},
    {kSub, "Sub"},
    {kMul, "Mul"},
    {kDiv, "Div"},
    {kMod, modulo},
    {kPow, "Pow"},
    {kMax, "Max"},
    {kMin, "Min"},
    {kReluGradient, relu_gradient},
    {kTanhGradient, tanh_gradient},
    {kSigmoidGradient, sigmoid_gradient},
    {kEqual, "Equal"},
    {kLess, "Less"},
    {kLessEqual, "LessOrEqual"},
    {kAnd, "And"},
    {kOr, "Or"},
    {kSelect, choose},
};

}  // namespace

RuleTable elementwise_rules() { return kElementwiseRules; }

}  // namespace backflow::onnx_export
