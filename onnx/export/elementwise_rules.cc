// Rules for the elementwise primitives that no single operator of ONNX serves, in every runtime and element type.
#include <numbers>

#include "onnx/export/ranks.h"
#include "onnx/export/rules.h"
#include "ops/half.h"
#include "ops/primitives.h"
#include "ops/settings.h"
#include "ops/special.h"

namespace backflow::onnx_export {
namespace {

void assume(Translation& node) {
  const Wire holds = node.args.flag("expected") ? node.single(1) : op("Not", {node.single(1)});
  node.set(checked(node.input(0), holds, std::string(node.args.text("blob")) + " was exported with another rank"));
}

void convert(Translation& node) { node.set(cast(node.input(0), node.output().dtype)); }

// No wire has a 16-bit float type, so the one between the casts claims another of that size.
void round_to_half(Translation& node) {
  const Wire x = node.input(0);
  if (x->dtype != DType::kFloat32) return node.set(x);
  const Half format = node.args.flag("bfloat16") ? Half::kBfloat16 : Half::kFloat16;
  node.set(cast(x.builder().add("Cast", {x}, {{"to", type_code(format)}}, {DType::kUint16})[0], DType::kFloat32));
}

void scale_and_shift(Translation& node) {
  const auto [scale, shift] = AffineSettings::of(node.args);
  node.set(node.input(0) * scale + shift);
}

// ONNX Runtime has the next two for float32 only.
void cosine(Translation& node) {
  const Wire x = node.input(0);
  if (x->dtype == DType::kFloat32) return node.set(op("Cos", {x}));
  const Wire half = op("Sin", {x * 0.5});
  node.set(1 - half * half * 2);
}

// log(1 + x), for a finite x above -1. The second term gives back what the sum rounded away.
Wire log_of_sum(Wire x) {
  const Wire sum = x + 1;
  return op("Log", {sum}) + (x - (sum - 1)) / sum;
}

void log_of_one_plus(Translation& node) {
  const Wire x = node.input(0);
  node.set(where(less(op("Abs", {x}), number(x, 1)), log_of_sum(x), op("Log", {x + 1})));
}

void angle(Translation& node) {
  const Wire y = node.input(0), x = node.input(1), one = number(x, 1);
  const auto has_sign_bit = [&](Wire v) { return less(v + one / v, number(v, 0)); };
  const Wire height = op("Abs", {y}), width = op("Abs", {x});
  // Two zeros, or two infinities, have no ratio.
  const Wire slope = where(equal(height, width), cast(is_positive(height), x->dtype), height / width);
  const Wire acute = op("Atan", {slope});
  const Wire size = where(has_sign_bit(x), std::numbers::pi - acute, acute);
  node.set(size * where(has_sign_bit(y), -one, one));
}

void softplus(Translation& node) {
  const Wire x = node.input(0);
  if (x->dtype == DType::kFloat32) return node.set(op("Softplus", {x}));
  const Wire tail = log_of_sum(op("Exp", {-op("Abs", {x})}));
  node.set(op("Relu", {x}) + tail);
}

// ONNX Runtime's Sigmoid is off by up to 1e-7 everywhere, which leaves the lower tail no digits.
// onnx/import/sigmoids.h reads this form back.
void sigmoid(Translation& node) {
  const Wire x = node.input(0);
  const double rounds_to_one = x->dtype == DType::kFloat32 ? 20 : 40;
  const Wire odds = op("Exp", {op("Min", {x, number(x, rounds_to_one)})});
  node.set(odds / (odds + 1));
}

void rectify(Translation& node) {
  const Wire x = node.input(0);
  node.set(is_float(x->dtype) ? op("Relu", {x}) : larger(x, number(x, 0)));
}

void sign(Translation& node) {
  const Wire x = node.input(0);
  node.set(is_misordered(x->dtype) ? as_int64(is_positive(x)) - as_int64(less(x, number(x, 0))) : op("Sign", {x}));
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

constexpr RuleRow kElementwiseRules[]{
    {kAssume, assume},
    {kCast, convert},
    {kCastLike, convert},
    {kCastGradient, convert},
    {kRoundToHalf, round_to_half},
    {kSign, sign},
    {kAffine, scale_and_shift},
    {kCos, cosine},
    {kLog1p, log_of_one_plus},
    {kAtan2, angle},
    {kSigmoid, sigmoid},
    {kSoftplus, softplus},
    {kRelu, rectify},
    {kSum, add_all},
    {kMod, modulo},
    {kMax, [](Translation& node) { node.set(larger(node.input(0), node.input(1))); }},
    {kMin, [](Translation& node) { node.set(smaller(node.input(0), node.input(1))); }},
    {kReluGradient, relu_gradient},
    {kTanhGradient, tanh_gradient},
    {kSigmoidGradient, sigmoid_gradient},
    {kSelect, choose},
};

}  // namespace

RuleTable elementwise_rules() { return kElementwiseRules; }

}  // namespace backflow::onnx_export
