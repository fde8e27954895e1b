// Standardising each channel, and the projection that is its gradient.
#include "ops/normalization.h"

#include <cmath>

#include "kernels/normalize.h"
#include "ops/channels.h"
#include "ops/native/moments.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

int64_t channel_count(const Inference& node) {
  require_float(node, 0);
  if (node.rank(0) < 2) fail("it takes a batch axis and a channel axis, not {}", to_string(node.input(0)));
  return node.shape(0)[1];
}

void infer_standardize(Inference& node) {
  const int64_t channels = channel_count(node);
  if (!(node.args.real("epsilon") >= 0)) fail("epsilon must not be negative");
  infer_same(node);
  for (size_t i = 1; i < node.output_count(); ++i) node.set(node.dtype(0), {channels}, i);
}

void infer_standardize_gradient(Inference& node) {
  require_same_dtype(node, 3);
  if (!shapes_agree(node.shape(0), node.shape(1))) fail("the gradient must have the shape of the normalised tensor");
  if (!shapes_agree(node.shape(2), {channel_count(node)})) fail("it needs one factor for each channel");
  infer_same(node);
}

template <class Visit>
void for_each_of_channel(const Around& dims, int64_t channel, Visit visit) {
  for (int64_t outer = 0; outer < dims.outer && dims.inner > 0; ++outer) {
    for (int64_t i = 0; i < dims.inner; ++i) visit((outer * dims.length + channel) * dims.inner + i);
  }
}

template <class Term>
double channel_mean(const Around& dims, int64_t channel, Term term) {
  double total = 0;
  double count = 0;
  for_each_of_channel(dims, channel, [&](int64_t i) {
    total += term(i);
    ++count;
  });
  return total / std::max(count, 1.0);
}

void standardize_elements(Evaluation& node) {
  const Around dims(node.shape(), 1);
  const Elements<double> x(node.input(0));
  const double epsilon = node.args.real("epsilon");
  Result<double> y(node.shape());
  Result<double> mean({dims.length});
  Result<double> variance({dims.length});
  Result<double> factor({dims.length});
  for (int64_t c = 0; c < dims.length; ++c) {
    mean[c] = channel_mean(dims, c, [&](int64_t i) { return x[i]; });
    variance[c] = channel_mean(dims, c, [&](int64_t i) { return (x[i] - mean[c]) * (x[i] - mean[c]); });
    const double deviation = std::sqrt(variance[c] + epsilon);
    factor[c] = 1 / deviation;
    for_each_of_channel(dims, c, [&](int64_t i) { y[i] = (x[i] - mean[c]) / deviation; });
  }
  node.set(y);
  node.set(mean, 1);
  node.set(variance, 2);
  if (node.output_count() == 4) node.set(factor, 3);
}

void standardize_gradient_elements(Evaluation& node) {
  const Around dims(node.shape(), 1);
  const Elements<double> g(node.input(0));
  const Elements<double> y(node.input(1));
  const Elements<double> factor(node.input(2));
  Result<double> result(node.shape());
  for (int64_t c = 0; c < dims.length; ++c) {
    const double level = channel_mean(dims, c, [&](int64_t i) { return g[i]; });
    const double slope = channel_mean(dims, c, [&](int64_t i) { return g[i] * y[i]; });
    for_each_of_channel(dims, c, [&](int64_t i) { result[i] = factor[c] * (g[i] - level - y[i] * slope); });
  }
  node.set(result);
}

std::optional<kernels::Channels> fast_standardize(const Inference& node) {
  if (node.shape(0).size() == 0) return {};
  const Around dims(node.shape(0), 1);
  return kernels::Channels{dims.outer, dims.length, dims.inner};
}

Kernel prepare_standardize(const Inference& node) {
  const auto channels = fast_standardize(node);
  if (!channels) return {};
  const double epsilon = node.args.real("epsilon");
  const bool has_factor = node.output_count() == 4;
  if (node.dtype(0) == DType::kFloat64 || native::are_columns(*channels)) {
    return native::standardize_kernel(node.dtype(0), *channels, epsilon, has_factor);
  }
  return [channels = *channels, epsilon, has_factor](const Operands& data) {
    kernels::normalize(channels, epsilon, data.in(0), data.out(), data.out(1), data.out(2),
                       has_factor ? data.out(3) : nullptr);
  };
}

Kernel prepare_standardize_gradient(const Inference& node) {
  const auto channels = fast_standardize(node);
  if (!channels) return {};
  if (node.dtype(0) == DType::kFloat64 || native::are_columns(*channels)) {
    return native::standardize_gradient_kernel(node.dtype(0), *channels);
  }
  return [channels = *channels](const Operands& data) {
    kernels::normalize_gradient(channels, data.in(0), data.in(1), data.in(2), data.out());
  };
}

// Reads the outputs only, so that the input need not be kept.
void standardize_gradient(Backward& back) {
  const Value y = back.output();
  const bool has_factor = back.node.outputs.size() == 4;
  const Value factor = has_factor ? back.output(3) : inverse_deviation(back.output(2), back.args.real("epsilon"));
  std::vector<Value> terms;
  if (back.grad()) terms.push_back(emit(kStandardizeGradient, {back.grad(), y, factor}));
  if (back.grad(1)) terms.push_back(broadcast(per_channel(back.grad(1) / channel_size(y), y), shape_of(y)));
  if (back.grad(2)) terms.push_back(y * per_channel(back.grad(2) / (factor * channel_size(y)) * 2, y));
  if (has_factor && back.grad(3))
    terms.push_back(y * per_channel(-(back.grad(3) * factor * factor) / channel_size(y), y));
  back.give(0, terms.size() == 1 ? terms[0] : emit(kSum, terms));
}

void standardize_second_gradient(Backward& back) {
  const auto [g, y, factor] = back.inputs<3>();
  const Value h = back.grad();
  if (back.wants(0)) back.give(0, emit(kStandardizeGradient, {h, y, factor}));
  if (back.wants(1)) {
    const Value weight = -factor / channel_size(y);
    const Value first = h * per_channel(channel_sums(g * y) * weight, y);
    back.give(1, first + g * per_channel(channel_sums(h * y) * weight, y));
  }
  if (back.wants(2)) {
    const Value ones = broadcast(scalar_like(factor, 1), shape_of(factor));
    back.give(2, channel_sums(h * emit(kStandardizeGradient, {g, y, ones})));
  }
}

}  // namespace

Standardized standardize_channels(Value x, double epsilon) {
  const Node& node = x.graph().add(kStandardize, {x}, {exact_real("epsilon", epsilon)}, 4);
  return {node.outputs[0], node.outputs[1], node.outputs[2], node.outputs[3]};
}

Standardized standardize_rows(Value matrix, double epsilon) {
  return standardize_channels(emit(kUnsqueeze, {matrix, integers(matrix.graph(), {0})}), epsilon);
}

Value inverse_deviation(Value variance, double epsilon) {
  const Value deviation = emit(kSqrt, {variance + epsilon});
  return scalar_like(variance, 1) / deviation;
}

Value channel_size(Value x) {
  const Value dims = emit(kGather, {shape_of(regroup(x, {0, 0, -1})), integers(x.graph(), {0, 2})});
  return cast_like(emit(kReduceProd, {dims}), x);
}

constinit const Primitive kStandardize{
    .name = "Standardize",
    .doc =
        "x -> (y, mean, variance, [factor]): (x - mean) * factor, where factor = 1 / sqrt(variance + epsilon), the "
        "moments of each channel (axis 1) being "
        "taken over all other axes. Those of nothing are 0.",
    .outputs = {3, 4},
    .arguments = "epsilon",
    .infer = infer_standardize,
    .reference = standardize_elements,
    .prepare = prepare_standardize,
    .gradient = standardize_gradient,
};

constinit const Primitive kStandardizeGradient{
    .name = "StandardizeGradient",
    .doc = "(g, y, factor): factor * (g - mean(g) - y * mean(g * y)), with a factor and means for each channel.",
    .inputs = 3,
    .infer = infer_standardize_gradient,
    .reference = standardize_gradient_elements,
    .prepare = prepare_standardize_gradient,
    .gradient = standardize_second_gradient,
};

PrimitiveTable normalization_primitives() {
  static constexpr std::array kTable{&kStandardize, &kStandardizeGradient};
  return kTable;
}

}  // namespace backflow
