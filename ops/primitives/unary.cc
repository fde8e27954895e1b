// Elementwise functions of one tensor.
#include <cmath>
#include <numbers>

#include "kernels/elementwise.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"
#include "runtime/tape.h"

namespace backflow {
namespace {

using kernels::Opcode;

constexpr int code(Opcode opcode) { return static_cast<int>(opcode); }

template <double (*Function)(double)>
void real(Evaluation& node) {
  map_reals(node, Function);
}

void number(Evaluation& node, const BinaryFunction& of_first) {
  node.set(combine(node.input(0), node.input(0), node.shape(), of_first));
}

double sigmoid(double x) { return x >= 0 ? 1 / (1 + std::exp(-x)) : std::exp(x) / (1 + std::exp(x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

constexpr auto kNegated = []<class T>(T x, T) { return T(-Wrapping<T>(x)); };

void cast_back(Backward& back) { back.give(0, emit(kCastGradient, {back.grad(), scalar_like(back.input(0), 0)})); }

void infer_cast_gradient(Inference& node) {
  const Type& gradient = node.input(0);
  const Type& like = node.input(1);
  if (gradient.kind == Type::Kind::kNothing || (like.is_tensor() && !is_float(like.dtype))) {
    node.set(Type::missing());
  } else if (gradient.is_tensor() && like.is_tensor()) {
    Type type = Type::tensor(like.dtype, gradient.shape);
    type.partial = gradient.partial || like.partial;
    node.set(type);
  }
}

}  // namespace

constinit const Primitive kIdentity{
    .name = "Identity",
    .doc = "Passes any blob on.",
    .infer = [](Inference& node) { node.set(node.input(0)); },
    .apply = [](Args, std::span<Blob> in, std::span<Blob> out) { out[0] = std::move(in[0]); },
    .gradient = [](Backward& back) { back.give(0, back.grad()); },
};

constinit const Primitive kStopGradient{
    .name = "StopGradient",
    .doc = "Passes a tensor on, and no gradient back.",
    .traits = kView,
    .infer = infer_same,
    .reference = pass_on,
};

constinit const Primitive kNeg{
    .name = "Neg",
    .doc = "-x",
    .traits = kElementwise,
    .infer = infer_same,
    .reference = [](Evaluation& node) { number(node, kNegated); },
    .opcode = code(Opcode::kNeg),
    .gradient = [](Backward& back) { back.give(0, -back.grad()); },
};

constinit const Primitive kAbs{
    .name = "Abs",
    .doc = "|x|. The gradient at 0 is 0.",
    .traits = kElementwise,
    .infer = infer_same,
    .reference =
        [](Evaluation& node) { number(node, []<class T>(T x, T) { return std::signbit(x) ? kNegated(x, x) : x; }); },
    .opcode = code(Opcode::kAbs),
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kSign, {back.input(0)})); },
};

constinit const Primitive kSign{
    .name = "Sign",
    .doc = "-1, 0 or 1.",
    .traits = kElementwise,
    .infer = infer_same,
    .reference = [](Evaluation& node) { map_reals(node, [](double x) { return x > 0   ? 1
                                                                              : x < 0 ? -1
                                                                                      : x; }); },
};

constinit const Primitive kFloor{
    .name = "Floor",
    .doc = "Rounds down.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::floor>,
};

constinit const Primitive kCeil{
    .name = "Ceil",
    .doc = "Rounds up.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::ceil>,
};

constinit const Primitive kAffine{
    .name = "Affine",
    .doc = "x * scale + shift",
    .arguments = "scale shift",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference =
        [](Evaluation& node) {
          const double scale = node.args.real("scale", 1);
          const double shift = node.args.real("shift", -0.0);
          const Elements<double> x(node.input(0));
          Result<double> y(node.shape());
          for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i] * scale + shift;
          node.set(y);
        },
    .opcode = code(Opcode::kAffine),
    .gradient =
        [](Backward& back) {
          const double scale = back.args.real("scale", 1);
          back.give(0, scale == 1 ? back.grad() : back.grad() * scale);
        },
};

constinit const Primitive kExp{
    .name = "Exp",
    .doc = "e to the power of x.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::exp>,
    .opcode = code(Opcode::kExp),
    .gradient = [](Backward& back) { back.give(0, back.grad() * back.output()); },
};

constinit const Primitive kLog{
    .name = "Log",
    .doc = "The natural logarithm.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::log>,
    .opcode = code(Opcode::kLog),
    .gradient = [](Backward& back) { back.give(0, back.grad() / back.input(0)); },
};

constinit const Primitive kSqrt{
    .name = "Sqrt",
    .doc = "The square root.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::sqrt>,
    .opcode = code(Opcode::kSqrt),
    .gradient = [](Backward& back) { back.give(0, back.grad() / (back.output() * 2)); },
};

constinit const Primitive kSin{
    .name = "Sin",
    .doc = "The sine.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::sin>,
    .opcode = code(Opcode::kSin),
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kCos, {back.input(0)})); },
};

constinit const Primitive kCos{
    .name = "Cos",
    .doc = "The cosine.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::cos>,
    .opcode = code(Opcode::kCos),
    .gradient = [](Backward& back) { back.give(0, -(back.grad() * emit(kSin, {back.input(0)}))); },
};

constinit const Primitive kTanh{
    .name = "Tanh",
    .doc = "The hyperbolic tangent.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::tanh>,
    .opcode = code(Opcode::kTanh),
    .gradient = [](Backward& back) { back.give(0, emit(kTanhGradient, {back.grad(), back.output()})); },
};

constinit const Primitive kSigmoid{
    .name = "Sigmoid",
    .doc = "1 / (1 + exp(-x))",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<sigmoid>,
    .opcode = code(Opcode::kSigmoid),
    .gradient = [](Backward& back) { back.give(0, emit(kSigmoidGradient, {back.grad(), back.output()})); },
};

constinit const Primitive kErf{
    .name = "Erf",
    .doc = "The error function.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<std::erf>,
    .opcode = code(Opcode::kErf),
    .gradient =
        [](Backward& back) {
          const Value x = back.input(0);
          back.give(0, back.grad() * (emit(kExp, {-(x * x)}) * (2 * std::numbers::inv_sqrtpi)));
        },
};

constinit const Primitive kSoftplus{
    .name = "Softplus",
    .doc = "log(1 + exp(x)), without overflow.",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = real<softplus>,
    .gradient = [](Backward& back) { back.give(0, back.grad() * emit(kSigmoid, {back.input(0)})); },
};

constinit const Primitive kRelu{
    .name = "Relu",
    .doc = "max(x, 0). The gradient at 0 is 0.",
    .traits = kElementwise,
    .infer = infer_same,
    .reference = [](Evaluation& node) { number(node, []<class T>(T x, T) { return kLarger(x, T{0}); }); },
    .opcode = code(Opcode::kRelu),
    .gradient = [](Backward& back) { back.give(0, emit(kReluGradient, {back.grad(), back.output()})); },
};

constinit const Primitive kNot{
    .name = "Not",
    .doc = "Logical negation.",
    .traits = kElementwise,
    .infer =
        [](Inference& node) {
          if (node.dtype(0) != DType::kBool) fail("it takes bool, not {}", to_string(node.input(0)));
          infer_same(node);
        },
    .reference = [](Evaluation& node) { map_reals(node, [](double x) { return 1 - x; }); },
};

constinit const Primitive kCast{
    .name = "Cast",
    .doc = "Converts to the element type named by `to`. Floats are truncated, and saturate.",
    .arguments = "to",
    .traits = kElementwise,
    .infer = [](Inference& node) { node.set(node.args.dtype("to"), node.shape(0)); },
    .reference = pass_on,
    .gradient =
        [](Backward& back) {
          if (is_float(back.args.dtype("to"))) cast_back(back);
        },
};

constinit const Primitive kCastLike{
    .name = "CastLike",
    .doc = "(x, like): converts x to the element type of `like`.",
    .inputs = 2,
    .infer = [](Inference& node) { node.set(node.dtype(1), node.shape(0)); },
    .reference = pass_on,
    .differentiable = 1,
    .gradient = cast_back,
};

// Rules know no types, so only here can it show that the source of a cast was an integer.
constinit const Primitive kCastGradient{
    .name = "CastGradient",
    .doc = "(gradient, like): as CastLike, but absent unless `like` is a float.",
    .inputs = 2,
    .infer = infer_cast_gradient,
    .apply =
        [](Args, std::span<Blob> in, std::span<Blob> out) {
          const bool exists = !is_absent(in[0]) && !is_absent(in[1]) && is_float(in[1].tensor().dtype());
          out[0] = exists ? in[0].tensor().cast(in[1].tensor().dtype()) : absent_blob();
        },
    .differentiable = 1,
    .gradient = cast_back,
};

PrimitiveTable unary_primitives() {
  static constexpr std::array kTable{&kIdentity, &kStopGradient, &kNeg,      &kAbs,         &kSign,     &kFloor,
                                     &kCeil,     &kAffine,       &kExp,      &kLog,         &kSqrt,     &kSin,
                                     &kCos,      &kTanh,         &kSigmoid,  &kErf,         &kSoftplus, &kRelu,
                                     &kNot,      &kCast,         &kCastLike, &kCastGradient};
  return kTable;
}

}  // namespace backflow
