// Caffe2's optimiser steps. Their rate is negative and their step is added, except with momentum.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/normalization.h"
#include "ops/sparse_updates.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

Value root(Value x) { return emit(kSqrt, {x}); }
Value number(const Lowering& op, size_t i) { return as_scalar(op.input(i)); }
// Caffe2 asks only for the right number of elements.
Value like_first(const Lowering& op, size_t i) { return reshape(op.input(i), shape_of(op.input(0))); }
double epsilon_of(Args args) { return args.real("epsilon", 1e-5); }

Value moving_average(Value average, double decay, Value latest) {
  const Value kept = average * decay;
  return kept + latest * (1 - decay);
}

// Each output keeps the shape of the input that it replaces.
void replace(Lowering& op, size_t input, Value value, size_t output) {
  op.set(reshape(value, shape_of(op.input(input))), output);
}

void count(Lowering& op) {
  const Value counter = op.inputs().back();
  const Value next = as_scalar(counter) + constant(op.graph, Tensor::scalar<int64_t>(1));
  op.set(reshape(next, shape_of(counter)));
}

void momentum(Lowering& op) {
  const double factor = op.args.real("momentum", 0);
  const Value push = op.input(0) * number(op, 2);
  const Value velocity = like_first(op, 1) * factor + push;
  const Value step = op.args.flag("nesterov") ? velocity * factor + push : velocity;
  op.set(step);
  replace(op, 1, velocity, 1);
  if (op.has_input(3)) replace(op, 3, like_first(op, 3) - step, 2);
}

void adagrad(Lowering& op) {
  const Value w = op.input(0);
  const double weight_decay = op.args.real("weight_decay", 0);
  Value g = like_first(op, 2);
  if (weight_decay != 0) g = g + w * weight_decay;
  const Value kept = like_first(op, 1) * op.args.real("decay", 1);
  const Value squares = kept + g * g;
  const Value divisor = root(squares) + epsilon_of(op.args);
  const Value rates = number(op, 3) / divisor;
  const Value step = rates * g;
  op.set(w + step);
  replace(op, 1, squares, 1);
  op.set(rates, 2);
  op.set(step, 3);
}

struct AdamSettings {
  explicit AdamSettings(Args args) : beta1(args.real("beta1", 0.9F)), beta2(args.real("beta2", 0.999F)) {
    if (args.flag("enableRAdam")) fail("enableRAdam is not supported");
  }

  // The counter has been increased already, and Caffe2 adds another 1.
  Value correction(Value counter, Value like) const {
    const Value steps = cast(as_scalar(counter), DType::kFloat64) + 1.0;
    const auto unbiased = [&](double beta) { return affine(emit(kPow, {scalar_like(steps, beta), steps}), -1, 1); };
    const Value of_squares = root(unbiased(beta2));
    return cast_like(of_squares / unbiased(beta1), like);
  }

  double beta1, beta2;
};

void adam(Lowering& op) {
  const AdamSettings settings(op.args);
  const Value correction = settings.correction(op.input(5), op.input(0));
  const Value rate = number(op, 4) * correction;
  const Value g = like_first(op, 3);
  const Value mean = moving_average(like_first(op, 1), settings.beta1, g);
  const Value square = g * g;
  const Value squares = moving_average(like_first(op, 2), settings.beta2, square);
  const Value direction = mean / (root(squares) + epsilon_of(op.args));
  op.set(op.input(0) + direction * rate);
  replace(op, 1, mean, 1);
  replace(op, 2, squares, 2);
  if (op.has_output(3)) op.set(direction * correction, 3);
}

void rms_prop(Lowering& op) {
  const Value g = op.input(0);
  const Value square = g * g;
  const Value squares = moving_average(like_first(op, 1), op.args.real("decay", 0.9F), square);
  const Value divisor = root(squares + epsilon_of(op.args));
  const Value push = g * number(op, 3) / divisor;
  const Value velocity = like_first(op, 2) * op.args.real("momentum", 0) + push;
  op.set(velocity);
  replace(op, 1, squares, 1);
  replace(op, 2, velocity, 2);
}

void adadelta(Lowering& op) {
  const double decay = op.args.real("decay", 0.95F);
  const Value g = like_first(op, 3);
  const Value square = g * g;
  const Value squares = moving_average(like_first(op, 1), decay, square);
  const Value past_steps = like_first(op, 2);
  const Value reach = root(past_steps + epsilon_of(op.args));
  const Value step = reach / root(squares + epsilon_of(op.args)) * g;
  op.set(op.input(0) + step * number(op, 4));
  replace(op, 1, squares, 1);
  replace(op, 2, moving_average(past_steps, decay, step * step), 2);
}

void lars(Lowering& op) {
  const auto norm = [&](size_t i) { return emit(kReduceNorm, {op.input(i)}); };
  const Value size = norm(0);
  const Value relative = norm(1) / size;
  const Value divisor = relative + number(op, 2) + op.args.real("offset", 0.5);
  const Value trusted = number(op, 3) / divisor;
  const Value has_size = less(scalar_like(size, 0), size);
  const Value capped = emit(kMin, {select(has_size, trusted, scalar_like(size, 1)), number(op, 4)});
  op.set(as_vector(emit(kMax, {capped, scalar_like(size, op.args.real("lr_min", 0.02))})));
}

void lp_norm(Lowering& op) {
  const int64_t power = op.args.integer("p", 2);
  if (power != 1 && power != 2) fail("p must be 1 or 2, not {}", power);
  const Value terms = power == 1 ? emit(kAbs, {op.input(0)}) : op.input(0) * op.input(0);
  op.set(as_vector(op.args.flag("average") ? mean_of_all(terms) : emit(kReduceSum, {terms})));
}

void clip_by_scaling(Lowering& op) {
  const double stated = op.args.real("threshold");
  if (!(stated > 0)) fail("the threshold must be positive, not {}", stated);
  const Value norm = number(op, 1);
  const Value threshold = op.has_input(2) ? number(op, 2) * stated : scalar_like(norm, stated);
  op.set(op.input(0) * (threshold / emit(kMax, {norm, threshold})));
}

void set_all(Lowering& op, const Primitive& step, ValueList inputs, Arguments arguments) {
  const Node& node = op.graph.add(step, inputs, std::move(arguments), op.output_count());
  for (size_t i = 0; i < op.output_count(); ++i) op.set(node.outputs[i], i);
}

void scatter_weighted_sum(Lowering& op) {
  if (op.input_count() % 2 != 1) fail("after the indices it takes pairs of rows and a weight");
  const Value indices = as_vector(op.input(2));
  const Value shape = join({shape_of(indices), dimensions(op.input(0), 1)});
  Value table = op.input(0);
  for (size_t i = 3; i < op.input_count(); i += 2) {
    const Value keep = i == 3 ? op.input(1) : scalar_like(table, 1);
    table = emit(kSparseAddUpdate, {table, reshape(op.input(i), shape), indices, op.input(i + 1), keep});
  }
  op.set(table);
}

void sparse_momentum(Lowering& op) {
  const Node& node =
      op.graph.add(kSparseMomentumUpdate, {op.input(3), op.input(1), op.input(0), op.input(4), op.input(2)},
                   {{"momentum", op.args.real("momentum", 0)}, {"nesterov", op.args.flag("nesterov")}}, 3);
  for (size_t i = 0; i < 3; ++i) op.set(node.outputs[2 - i], i);
}

template <bool RowWise>
void sparse_adagrad(Lowering& op) {
  if (op.args.real("decay", 1) != 1) fail("on sparse gradients the decay must be 1");
  if (op.args.integer("counter_halflife", -1) != -1) fail("counter_halflife is not supported");
  set_all(op, kSparseAdagradUpdate, {op.input(0), op.input(1), op.input(3), op.input(2), op.input(4)},
          {{"epsilon", epsilon_of(op.args)}, {"weight_decay", op.args.real("weight_decay", 0)}, {"row_wise", RowWise}});
}

template <bool RowWise>
void sparse_adam(Lowering& op) {
  const AdamSettings settings(op.args);
  const Value correction = settings.correction(op.input(6), op.input(0));
  const Value rate = number(op, 5) * correction;
  set_all(
      op, kSparseAdamUpdate, {op.input(0), op.input(1), op.input(2), op.input(4), op.input(3), rate},
      {{"beta1", settings.beta1}, {"beta2", settings.beta2}, {"epsilon", epsilon_of(op.args)}, {"row_wise", RowWise}});
}

constexpr std::string_view kAdamArguments = "beta1 beta2 epsilon enableRAdam";

}  // namespace

OperatorTable optimizer_operators() {
  static constexpr OperatorType kTable[]{
      {"Iter", "Adds 1 to an int64 counter.", 1, 1, "", count},
      {"AtomicIter", "(mutex, counter): as Iter.", 2, 1, "", count},
      {"CreateMutex", "An empty tensor, since the operators of a net never race.", 0, 1, "",
       [](Lowering& op) { op.set(constant(op.graph, Tensor())); }},
      {"MomentumSGD", "(g, velocity, rate) -> (step, velocity)", 3, 2, "momentum nesterov", momentum},
      {"MomentumSGDUpdate", "(g, velocity, rate, w) -> (step, velocity, w - step)", 4, 3, "momentum nesterov",
       momentum},
      {"Adagrad",
       "(w, squares, g, rate) -> (w, squares, [rates, [step]])",
       4,
       {2, 4},
       "epsilon decay weight_decay",
       adagrad},
      {"Adam",
       "(w, mean, squares, g, rate, counter) -> (w, mean, squares, [step / rate])",
       6,
       {3, 4},
       kAdamArguments,
       adam},
      {"RmsProp", "(g, squares, velocity, rate) -> (step, squares, velocity)", 4, 3, "decay momentum epsilon",
       rms_prop},
      {"Adadelta", "(w, squares, squared steps, g, rate) -> (w, squares, squared steps)", 5, 3, "decay epsilon",
       adadelta},
      {"Lars", "(w, g, weight decay, trust, ceiling): a factor for the rate of one layer.", 5, 1, "offset lr_min",
       lars},
      {"LpNorm", "The sum, or `average`, of |x|^p. No root is taken.", 1, 1, "p average", lp_norm},
      {.name = "EnsureCPUOutput", .doc = "Passes a blob on.", .primitive = &kIdentity},
      {.name = "CopyFromCPUInput", .doc = "Passes a blob on.", .primitive = &kIdentity},
      {.name = "EnsureDense", .doc = "Passes a blob on.", .primitive = &kIdentity},
      {"ClipTensorByScaling",
       "(x, norm, [factor]): x, scaled down if the norm exceeds `threshold` times the factor.",
       {2, 3},
       1,
       "threshold",
       clip_by_scaling},
      {"ScatterWeightedSum",
       "(table, weight, indices, rows, weight, ...): WeightedSum on the rows at the indices.",
       {5, kMany},
       1,
       "",
       scatter_weighted_sum},
      {"SparseMomentumSGDUpdate", "(g, velocity, rate, w, indices) -> (step, velocity, w)", 5, 3, "momentum nesterov",
       sparse_momentum},
      {"SparseAdagrad", "(w, squares, indices, g, rate) -> (w, squares)", 5, 2, "epsilon decay weight_decay",
       sparse_adagrad<false>},
      {"RowWiseSparseAdagrad", "As SparseAdagrad, with one mean square for each row.", 5, 2,
       "epsilon weight_decay counter_halflife", sparse_adagrad<true>},
      {"SparseAdam", "(w, mean, squares, indices, g, rate, counter) -> (w, mean, squares)", 7, 3, kAdamArguments,
       sparse_adam<false>},
      {"RowWiseSparseAdam", "As SparseAdam, with one mean square for each row.", 7, 3, kAdamArguments,
       sparse_adam<true>},
  };
  return kTable;
}

}  // namespace backflow::caffe2
