// Casts, and the primitives that pass a blob on.
#include "kernels/elementwise.h"
#include "ops/half.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"
#include "runtime/tape.h"

namespace backflow {
namespace {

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
    .traits = kAddsUp | kIsLinear,
    .infer = [](Inference& node) { node.set(node.input(0)); },
    .apply = [](Args, std::span<Blob> in, std::span<Blob> out) { out[0] = std::move(in[0]); },
    .gradient = [](Backward& back) { back.give(0, back.grad()); },
};

constinit const Primitive kStopGradient{
    .name = "StopGradient",
    .doc = "Passes a tensor on, and no gradient back.",
    .traits = kView | kPassesOn,
    .infer = infer_same,
    .reference = pass_on,
};

constinit const Primitive kCast{
    .name = "Cast",
    .doc = "Converts to the element type named by `to`. Floats are truncated, and saturate.",
    .arguments = "to",
    .traits = kElementwise | kKeepsOrder,
    .infer = [](Inference& node) { node.set(node.args.dtype("to"), node.shape(0)); },
    .reference = pass_on,
    .vector = kernels::cast_function,
    .gradient =
        [](Backward& back) {
          if (is_float(back.args.dtype("to"))) cast_back(back);
        },
};

constinit const Primitive kCastLike{
    .name = "CastLike",
    .doc = "(x, like): converts x to the element type of `like`.",
    .inputs = 2,
    .traits = kKeepsOrder,
    .infer = [](Inference& node) { node.set(node.dtype(1), node.shape(0)); },
    .reference = pass_on,
    .vector = kernels::cast_function,
    .differentiable = 1,
    .gradient = cast_back,
};

// Rules know no types, so only here can it show that the source of a cast was an integer.
constinit const Primitive kCastGradient{
    .name = "CastGradient",
    .doc = "(gradient, like): as CastLike, but absent unless `like` is a float.",
    .inputs = 2,
    .traits = kKeepsOrder | kIsLinear,
    .infer = infer_cast_gradient,
    .apply =
        [](Args, std::span<Blob> in, std::span<Blob> out) {
          const bool exists = !is_absent(in[0]) && !is_absent(in[1]) && is_float(in[1].tensor().dtype());
          out[0] = exists ? in[0].tensor().cast(in[1].tensor().dtype()) : absent_blob();
        },
    .vector = kernels::cast_function,
    .differentiable = 1,
    .gradient = cast_back,
};

PrimitiveTable unary_primitives() {
  static constexpr std::array kTable{&kIdentity, &kStopGradient, &kCast, &kCastLike, &kCastGradient, &kRoundToHalf};
  return kTable;
}

}  // namespace backflow
