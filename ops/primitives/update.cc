// The steps of optimisers.
#include <cmath>

#include "kernels/optimizers.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

// Inputs are the tensors to update, one for each output, then the gradient, and then single numbers.
void infer_update(Inference& node) {
  const size_t updated = node.output_count();
  require_float(node, 0);
  require_same_dtype(node, updated + 1);
  for (size_t i = 1; i < node.input_count(); ++i) {
    if (i <= updated ? !shapes_agree(node.shape(i), node.shape(0))
                     : !dims_agree(product(node.shape(i), 0, node.rank(i)), 1)) {
      fail("input {} must be {}, but is {}", i, i <= updated ? "shaped like the weight" : "one number",
           to_string(node.input(i)));
    }
  }
  for (size_t i = 0; i < updated; ++i) node.set(node.dtype(i), node.shape(i), i);
}

// Calls `step(values, gradient)` for each element, with the N values that it is to change.
template <size_t N, class Step>
void update_elements(Evaluation& node, Step step) {
  std::array<Tensor, N> tensors;
  std::array<double*, N> data{};
  for (size_t k = 0; k < N; ++k) {
    tensors[k] = node.input(k).cast(DType::kFloat64);
    data[k] = tensors[k].template mutable_data<double>();
  }
  const Elements<double> gradient(node.input(N));
  for (int64_t i = 0; i < gradient.size(); ++i) {
    std::apply([&](auto*... arrays) { step(arrays[i]..., gradient[i]); }, data);
  }
  for (size_t k = 0; k < N; ++k) node.set(tensors[k], k);
}

void sgd_elements(Evaluation& node) {
  const auto rate = node.input(2).item<double>();
  update_elements<1>(node, [&](double& w, double g) { w -= rate * g; });
}

void momentum_elements(Evaluation& node) {
  const auto rate = node.input(3).item<double>();
  const double momentum = node.args.real("momentum", 0.9);
  update_elements<2>(node, [&](double& w, double& velocity, double g) {
    velocity = momentum * velocity + g;
    w -= rate * velocity;
  });
}

void adagrad_elements(Evaluation& node) {
  const auto rate = node.input(3).item<double>();
  const double epsilon = node.args.real("epsilon", 1e-10);
  update_elements<2>(node, [&](double& w, double& squares, double g) {
    squares += g * g;
    w -= rate * g / (std::sqrt(squares) + epsilon);
  });
}

struct AdamSettings {
  explicit AdamSettings(Args args)
      : beta1(args.real("beta1", 0.9)),
        beta2(args.real("beta2", 0.999)),
        epsilon(args.real("epsilon", 1e-8)),
        weight_decay(args.real("weight_decay", 0)) {}

  double beta1, beta2, epsilon, weight_decay;
};

void adam_elements(Evaluation& node) {
  const AdamSettings adam(node.args);
  const auto rate = node.input(4).item<double>();
  const auto step = node.input(5).item<double>();
  const double correction1 = 1 - std::pow(adam.beta1, step);
  const double correction2 = 1 - std::pow(adam.beta2, step);
  update_elements<3>(node, [&](double& w, double& mean, double& squares, double g) {
    mean = adam.beta1 * mean + (1 - adam.beta1) * g;
    squares = adam.beta2 * squares + (1 - adam.beta2) * g * g;
    w -= rate * (adam.weight_decay * w + mean / correction1 / (std::sqrt(squares / correction2) + adam.epsilon));
  });
}

bool is_float32(const Inference& node, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (node.dtype(i) != DType::kFloat32) return false;
  }
  return true;
}

Kernel prepare_sgd(const Inference& node) {
  if (!is_float32(node, 3)) return {};
  return
      [count = node.shape(0).size()](const Operands& at) { kernels::sgd_update(count, *at.in(2), at.in(1), at.out()); };
}

Kernel prepare_momentum(const Inference& node) {
  if (!is_float32(node, 4)) return {};
  return [count = node.shape(0).size(),
          momentum = static_cast<float>(node.args.real("momentum", 0.9))](const Operands& at) {
    kernels::momentum_update(count, *at.in(3), momentum, at.in(2), at.out(1), at.out(0));
  };
}

Kernel prepare_adam(const Inference& node) {
  if (!is_float32(node, 5) || node.dtype(5) != DType::kInt64) return {};
  return [count = node.shape(0).size(), adam = AdamSettings(node.args)](const Operands& at) {
    const auto step = static_cast<double>(*at.in<int64_t>(5));
    const kernels::AdamStep settings{*at.in(4),
                                     float(adam.beta1),
                                     float(adam.beta2),
                                     float(adam.epsilon),
                                     float(adam.weight_decay),
                                     float(1 - std::pow(adam.beta1, step)),
                                     float(1 - std::pow(adam.beta2, step))};
    kernels::adam_update(count, settings, at.in(3), at.out(1), at.out(2), at.out(0));
  };
}

// Differentiating through a step would otherwise give zeros without a word.
void refuse_gradient(Backward& back) {
  fail("{} has no gradient; write the step with ordinary operators to differentiate it", back.node.primitive->name);
}

void infer_zeros_if_unset(Inference& node) {
  const Type& state = node.input(0);
  const Type& like = node.input(1);
  Type type = state;
  if (state.partial) widen(type, like.is_tensor() ? Type::tensor(like.dtype, like.shape) : Type::any());
  type.partial = !type.is_tensor();
  node.set(type);
}

}  // namespace

constinit const Primitive kZerosIfUnset{
    .name = "ZerosIfUnset",
    .doc = "(state, like): the state or, until it is set, zeros of the type and shape of `like`.",
    .inputs = 2,
    .traits = kTakesUnset,
    .infer = infer_zeros_if_unset,
    .apply =
        [](Args, std::span<Blob> in, std::span<Blob> out) {
          out[0] = in[0].is_set() ? in[0].tensor() : Tensor::zeros(in[1].tensor().dtype(), in[1].tensor().shape());
        },
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, back.grad()); },
};

constinit const Primitive kIncrement{
    .name = "Increment",
    .doc = "Adds 1 to a counter, which is an int64 scalar. An unset one counts as 0.",
    .traits = kTakesUnset,
    .infer = [](Inference& node) { node.set(DType::kInt64, {}); },
    .apply =
        [](Args, std::span<Blob> in, std::span<Blob> out) {
          Result<int64_t> next({});
          next[0] = kWrappingAdd(in[0].is_set() ? in[0].tensor().item<int64_t>() : 0, int64_t{1});
          out[0] = Tensor(next);
        },
};

constinit const Primitive kSgdUpdate{
    .name = "SgdUpdate",
    .doc = "(w, g, rate): w - rate * g",
    .inputs = 3,
    .traits = kUpdate,
    .infer = infer_update,
    .reference = sgd_elements,
    .prepare = prepare_sgd,
    .gradient =
        [](Backward& back) {
          const auto [w, g, rate] = back.inputs<3>();
          const Value h = back.grad();
          if (back.wants(0)) back.give(0, h);
          if (back.wants(1)) back.give(1, -(h * cast_like(emit(kReduceSum, {rate}), h)));
          if (back.wants(2)) back.give(2, reshape(cast_like(-emit(kReduceSum, {h * g}), rate), shape_of(rate)));
        },
};

constinit const Primitive kMomentumUpdate{
    .name = "MomentumUpdate",
    .doc = "(w, velocity, g, rate) -> (w, velocity): velocity = momentum * velocity + g; w -= rate * velocity",
    .inputs = 4,
    .outputs = 2,
    .arguments = "momentum",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = momentum_elements,
    .prepare = prepare_momentum,
    .gradient = refuse_gradient,
};

constinit const Primitive kAdagradUpdate{
    .name = "AdagradUpdate",
    .doc = "(w, squares, g, rate) -> (w, squares): squares += g * g; w -= rate * g / (sqrt(squares) + epsilon)",
    .inputs = 4,
    .outputs = 2,
    .arguments = "epsilon",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = adagrad_elements,
    .gradient = refuse_gradient,
};

constinit const Primitive kAdamUpdate{
    .name = "AdamUpdate",
    .doc =
        "(w, mean, squares, g, rate, step) -> (w, mean, squares): Adam, with decoupled weight decay. Steps count from "
        "1.",
    .inputs = 6,
    .outputs = 3,
    .arguments = "beta1 beta2 epsilon weight_decay",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = adam_elements,
    .prepare = prepare_adam,
    .gradient = refuse_gradient,
};

PrimitiveTable update_primitives() {
  static constexpr std::array kTable{&kZerosIfUnset,   &kIncrement,     &kSgdUpdate,
                                     &kMomentumUpdate, &kAdagradUpdate, &kAdamUpdate};
  return kTable;
}

}  // namespace backflow
