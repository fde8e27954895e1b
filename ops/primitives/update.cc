// The steps of optimisers, and what comes just before them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops/reference.h"
#include "ops/type_rules.h"
#include "ops/updates.h"
#include "runtime/access.h"
#include "runtime/buffer_pool.h"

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
  if (const size_t last = update_switch(updated); last < node.input_count() && node.dtype(last) != DType::kBool) {
    fail("input {} must be a bool, but is {}", last, to_string(node.input(last)));
  }
  for (size_t i = 0; i < updated; ++i) node.set(node.dtype(i), node.shape(i), i);
}

// Calls `step(values, gradient)` for each element, with the N values that it is to change.
template <size_t N, class Step>
void update_elements(Evaluation& node, const UpdateSettings& settings, Step step) {
  std::array<Tensor, N> tensors;
  std::array<double*, N> data{};
  for (size_t k = 0; k < N; ++k) {
    tensors[k] = node.input(k).cast(DType::kFloat64);
    data[k] = tensors[k].template mutable_data<double>();
  }
  const Elements<double> gradient(node.input(N));
  const int64_t width = product(node.shape(), std::min(1, node.shape().rank()), node.shape().rank());
  const bool steps = node.input_count() <= update_switch(N) || node.input(update_switch(N)).template item<bool>();
  for (int64_t row = 0; row < gradient.size() && steps; row += width) {
    bool rests = settings.lazy;
    for (int64_t i = row; i < row + width && rests; ++i) rests = gradient[i] == 0;
    for (int64_t i = row; i < row + width && !rests; ++i) {
      const double g = settings.l2 == 0 ? gradient[i] : gradient[i] + settings.l2 * data[0][i];
      std::apply([&](auto*... arrays) { step(arrays[i]..., g); }, data);
    }
  }
  for (size_t k = 0; k < N; ++k) node.set(tensors[k], k);
}

void sgd_elements(Evaluation& node) {
  const auto rate = node.input(2).item<double>();
  update_elements<1>(node, UpdateSettings::of(UpdateRule::kSgd, node.args),
                     [&](double& w, double g) { w -= rate * g; });
}

void momentum_elements(Evaluation& node) {
  const auto rate = node.input(3).item<double>();
  const auto settings = UpdateSettings::of(UpdateRule::kMomentum, node.args);
  update_elements<2>(node, settings, [&](double& w, double& velocity, double g) {
    velocity = settings.beta1 * velocity + g;
    w -= rate * velocity;
  });
}

void adagrad_elements(Evaluation& node) {
  const auto rate = node.input(3).item<double>();
  const auto settings = UpdateSettings::of(UpdateRule::kAdagrad, node.args);
  update_elements<2>(node, settings, [&](double& w, double& squares, double g) {
    squares += g * g;
    w -= rate * g / (std::sqrt(squares) + settings.epsilon);
  });
}

void adam_elements(Evaluation& node) {
  const auto settings = UpdateSettings::of(UpdateRule::kAdam, node.args);
  const double beta1 = settings.beta1, beta2 = settings.beta2;
  const auto rate = node.input(4).item<double>();
  const auto step = node.input(5).item<double>();
  const double correction1 = 1 - std::pow(beta1, step);
  const double correction2 = 1 - std::pow(beta2, step);
  update_elements<3>(node, settings, [&](double& w, double& mean, double& squares, double g) {
    mean = beta1 * mean + (1 - beta1) * g;
    squares = beta2 * squares + (1 - beta2) * g * g;
    w = w * (1 - rate * settings.weight_decay) -
        rate * mean / correction1 / (std::sqrt(squares / correction2) + settings.epsilon);
  });
}

template <UpdateRule Chosen>
Kernel prepare_update(const Inference& node) {
  const bool counts_in_int64 = Chosen != UpdateRule::kAdam || node.dtype(5) == DType::kInt64;
  if (!is_float(node.dtype(node.output_count() + 1)) || !counts_in_int64) return {};
  return float_kernel(node.dtype(0), [&]<class T>(T) { return UpdateKernel<T>(Chosen, node, node.input_count()); });
}

void infer_clip(Inference& node) {
  ClipSettings::of(node.args);
  if (node.input_count() != node.output_count()) fail("it has one output for each input");
  for (size_t i = 0; i < node.input_count(); ++i) {
    require_float(node, i);
    node.set(node.dtype(i), node.shape(i), i);
  }
}

void clip_elements(Evaluation& node) {
  const auto clipping = ClipSettings::of(node.args);
  std::vector<Tensor> gradients(node.input_count());
  const auto elements = [&](size_t i) { return std::span(gradients[i].mutable_data<double>(), gradients[i].size()); };
  double squares = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    gradients[i] = node.input(i).cast(DType::kFloat64);
    for (double& g : elements(i)) {
      g = std::clamp(g, -clipping.value, clipping.value);
      squares += g * g;
    }
  }
  const double factor = clipping.factor(squares);
  for (size_t i = 0; i < gradients.size(); ++i) {
    for (double& g : elements(i)) g *= factor;
    node.set(gradients[i], i);
  }
}

Kernel prepare_clip(const Inference& node) {
  std::vector<std::pair<int64_t, bool>> gradients;  // The size of each, and whether it is float64.
  gradients.reserve(node.input_count());
  for (size_t i = 0; i < node.input_count(); ++i)
    gradients.emplace_back(node.shape(i).size(), node.dtype(i) == DType::kFloat64);
  return [gradients, clipping = ClipSettings::of(node.args)](const Operands& at) {
    const auto for_each = [&](const auto& visit) {
      for (size_t i = 0; i < gradients.size(); ++i) {
        const auto [count, is_wide] = gradients[i];
        is_wide ? visit(count, at.out<double>(i)) : visit(count, at.out<float>(i));
      }
    };
    double squares = 0;
    if (std::isfinite(clipping.norm))
      for_each([&](int64_t count, auto* g) { squares += kernels::clamped_squares(count, clipping.value, g); });
    const double factor = clipping.factor(squares);
    if (factor == 1 && std::isinf(clipping.value)) return;
    for_each([&](int64_t count, auto* g) { kernels::clamp_and_scale(count, clipping.value, factor, g); });
  };
}

void infer_checked_loss(Inference& node) {
  if (node.input_count() > 1 && !shapes_agree(node.shape(0), node.shape(1))) {
    fail("the loss is {}, but its seed is {}", to_string(node.input(0)), to_string(node.input(1)));
  }
  if (node.args.flag("single") && !dims_agree(product(node.shape(0), 0, node.rank(0)), 1)) {
    fail(
        "the loss is {}, but must be one number. Average it in the model (AveragedLoss, ReduceMean) or, if it is the "
        "model's output, attach a loss to it with --criterion.",
        to_string(node.input(0)));
  }
  node.set(DType::kFloat64, {});
}

double checked_loss(double total) {
  if (!std::isfinite(total)) fail(Error::Kind::kNotFinite, "the loss is {}", std::isnan(total) ? "NaN" : "infinite");
  return total;
}

void checked_loss_elements(Evaluation& node) {
  const Elements<double> loss(node.input(0));
  const Elements<double> seed(node.input(node.input_count() - 1));
  Result<double> total({});
  for (int64_t i = 0; i < loss.size(); ++i) total[0] += node.input_count() > 1 ? loss[i] * seed[i] : loss[i];
  checked_loss(total[0]);
  node.set(total);
}

Kernel prepare_checked_loss(const Inference& node) {
  if (node.input_count() > 1) return {};
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [count = node.shape(0).size()](const Operands& at) {
      *at.out<double>() = checked_loss(std::accumulate(at.in<T>(0), at.in<T>(0) + count, 0.0));
    };
  });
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

Blob lasting_zeros(const Tensor& like) {
  detail::Buffer memory = lasting_buffer(like.byte_size());
  std::memset(memory.data(), 0, like.byte_size());
  Blob zeros;
  detail::Access::assign(zeros, like, std::move(memory));
  return zeros;
}

// State that was stored with one count for all weights has none of its own.
void count_step(Args /*args*/, std::span<Blob> in, std::span<Blob> out) {
  const Blob& count = in[0].is_set() || !in[1].is_set() ? in[0] : in[2];
  const int64_t added = in.size() < 4 || in[3].tensor().item<bool>() ? 1 : 0;
  Result<int64_t> next({});
  next[0] = kWrappingAdd(count.is_set() ? count.tensor().item<int64_t>() : 0, added);
  out[0] = Tensor(next);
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
          out[0] = in[0].is_set() ? Blob(in[0].tensor()) : lasting_zeros(in[1].tensor());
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

constinit const Primitive kStepCount{
    .name = "StepCount",
    .doc =
        "(count, state, shared, [steps]): a weight's count of steps, plus 1 unless `steps` is false. An unset count is "
        "0 or, if the weight already has a `state`, the `shared` count.",
    .inputs = {3, 4},
    .traits = kTakesUnset,
    .infer = [](Inference& node) { node.set(DType::kInt64, {}); },
    .apply = count_step,
};

constinit const Primitive kSgdUpdate{
    .name = "SgdUpdate",
    .doc =
        "(w, g, rate): w - rate * g. Every update first adds `l2` * w to g and, if `lazy`, leaves alone the rows in "
        "which g was zero. Each may have a bool as one more input, and changes nothing if that is false.",
    .inputs = {3, 4},
    .arguments = "l2 lazy",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = sgd_elements,
    .prepare = prepare_update<UpdateRule::kSgd>,
    .gradient =
        [](Backward& back) {
          const auto settings = UpdateSettings::of(UpdateRule::kSgd, back.args);
          if (settings.l2 != 0 || settings.lazy || back.input_count() > 3) refuse_gradient(back);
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
    .inputs = {4, 5},
    .outputs = 2,
    .arguments = "momentum l2 lazy",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = momentum_elements,
    .prepare = prepare_update<UpdateRule::kMomentum>,
    .gradient = refuse_gradient,
};

constinit const Primitive kAdagradUpdate{
    .name = "AdagradUpdate",
    .doc = "(w, squares, g, rate) -> (w, squares): squares += g * g; w -= rate * g / (sqrt(squares) + epsilon)",
    .inputs = {4, 5},
    .outputs = 2,
    .arguments = "epsilon l2 lazy",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = adagrad_elements,
    .prepare = prepare_update<UpdateRule::kAdagrad>,
    .gradient = refuse_gradient,
};

constinit const Primitive kAdamUpdate{
    .name = "AdamUpdate",
    .doc =
        "(w, mean, squares, g, rate, step) -> (w, mean, squares): Adam, with decoupled weight decay. Steps count from "
        "1.",
    .inputs = {6, 7},
    .outputs = 3,
    .arguments = "beta1 beta2 epsilon weight_decay l2 lazy",
    .traits = kUpdate,
    .infer = infer_update,
    .reference = adam_elements,
    .prepare = prepare_update<UpdateRule::kAdam>,
    .gradient = refuse_gradient,
};

constinit const Primitive kClipGradients{
    .name = "ClipGradients",
    .doc = "Brings each element within `value` of zero, and then scales all down if their joint norm exceeds `norm`.",
    .inputs = {1, kMany},
    .outputs = {1, kMany},
    .arguments = "value norm",
    .traits = kUpdate,
    .infer = infer_clip,
    .reference = clip_elements,
    .prepare = prepare_clip,
    .gradient = refuse_gradient,
};

constinit const Primitive kCheckedLoss{
    .name = "CheckedLoss",
    .doc =
        "(loss, [seed]): the sum of loss * seed as a float64, which must be finite. With `single` the loss must be one "
        "number.",
    .inputs = {1, 2},
    .arguments = "single",
    .traits = kFallible,
    .infer = infer_checked_loss,
    .reference = checked_loss_elements,
    .prepare = prepare_checked_loss,
    .gradient = refuse_gradient,
};

PrimitiveTable update_primitives() {
  static constexpr std::array kTable{&kZerosIfUnset,  &kIncrement,  &kStepCount,     &kSgdUpdate,  &kMomentumUpdate,
                                     &kAdagradUpdate, &kAdamUpdate, &kClipGradients, &kCheckedLoss};
  return kTable;
}

}  // namespace backflow
