// Rules for matrix products, softmax, normalisation and images.
#include "onnx/export/rules.h"
#include "ops/normalization.h"
#include "ops/settings.h"
#include "ops/softmax_loss.h"
#include "ops/suppression.h"
#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

void multiply(Translation& node) {
  const auto settings = MatMulSettings::of(node.args);
  const std::array transposed{settings.transpose_a, settings.transpose_b};
  Wires operands = node.inputs();
  if (is_float(node.dtype(0)) && node.output().shape.rank() == 2 && (transposed[0] || transposed[1])) {
    return node.set(op("Gemm", operands, {{"transA", transposed[0]}, {"transB", transposed[1]}}));
  }
  for (size_t i = 0; i < 2; ++i) {
    List order = axes_between(0, node.rank(i));
    std::swap(order[order.size() - 2], order.back());
    if (transposed[i]) operands[i] = transpose(operands[i], order);
  }
  const Wire product = op("MatMul", operands);
  // The gradient of a weight sums over rows. If there are none, ONNX Runtime clears only the first matrix of a batch.
  const bool may_be_unset = transposed[0] && node.shape(0)[node.rank(0) - 2] <= 0;
  node.set(may_be_unset ? where(is_positive(size_of(node.input(0))), product, 0) : product);
}

void linear(Translation& node) {
  const Wire x = node.input(0);
  const auto settings = LinearSettings::of(node.args);
  const int axis = checked_axis(settings.axis, node.rank(0));
  const Wire w = flatten(node.input(1), node.rank(1), settings.axis_w);
  const Wire y = op("Gemm", {flatten(x, node.rank(0), axis), w, node.input(2)}, {{"transB", 1}});
  node.set(axis == 1 ? y : reshape(y, concat({dimensions(x, 0, axis), dimensions(y, 1)})));
}

void softmax(Translation& node) {
  node.set(op(node.node.primitive->name, node.inputs(), {{"axis", node.axis(node.rank(0), -1)}}));
}

void softmax_gradient(Translation& node) {
  const Wire g = node.input(0);
  const Wire y = node.input(1);
  const List axis{node.axis(node.rank(0), -1)};
  const Wire mean = reduce("ReduceSum", g * y, axis, true);
  const Wire is_unused = both(op("IsNaN", {mean}), equal(reduce("ReduceSum", op("Abs", {g}), axis, true), 0));
  node.set(where(is_unused, number(y, 0), y * (g - mean)));
}

void cross_entropy(Translation& node) {
  const Wire labels = unsqueeze(as_int64(node.input(1)), {1});
  node.set(-as_vector(op("GatherElements", {op("LogSoftmax", {node.input(0)}), labels}, {{"axis", 1}})));
  node.set(op("Softmax", {node.input(0)}), 1);
}

void cross_entropy_gradient(Translation& node) {
  const Wire labels = unsqueeze(node.input(2), {1});
  const Wire errors = scatter(node.input(1), labels, filled(node.dtype(1), shape_of(labels), -1), 1);
  const Wire scales = unsqueeze(node.input(0), {1});
  const Wire is_unused = both(op("IsNaN", {slice(errors, 0, 1, 1)}), equal(scales, 0));
  node.set(where(is_unused, number(errors, 0), errors) * scales);
}

// Ready to broadcast against x. That of nothing is 0.
Wire channel_means(Wire x, int rank) {
  List axes = axes_between(1, rank);
  axes[0] = 0;
  const Wire sums = reduce("ReduceSum", x, axes, true);
  return sums / cast(at_least(size_of(x) / at_least(size_of(sums), 1), 1), x->dtype);
}

// In float64, where no square of a float32 overflows and a large mean keeps its digits.
void standardize(Translation& node) {
  const Wire x = cast(node.input(0), DType::kFloat64);
  const Wire mean = channel_means(x, node.rank(0));
  const Wire centred = x - mean;
  const Wire variance = channel_means(centred * centred, node.rank(0));
  const Wire factor = number(x, 1) / op("Sqrt", {variance + node.args.real("epsilon")});
  const Wires results{centred * factor, as_vector(mean), as_vector(variance), as_vector(factor)};
  for (size_t i = 0; i < node.output_count(); ++i) node.set(cast(results[i], node.dtype(0)), i);
}

void standardize_gradient(Translation& node) {
  const Wire g = node.input(0);
  const Wire y = node.input(1);
  const int rank = node.rank(0);
  const Wire centred = g - channel_means(g, rank);
  const Wire projected = centred - y * channel_means(g * y, rank);
  node.set(projected * unsqueeze(node.input(2), axes_between(1, rank - 1)));
}

void suppress(Translation& node) {
  Wires inputs = node.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = cast(inputs[i], i == 2 ? DType::kInt64 : DType::kFloat32);
  node.outputs = node.build.add("NonMaxSuppression", std::move(inputs), node.args.all(), {DType::kInt64});
}

constexpr RuleRow kLayerRules[]{
    {kMatMul, multiply},
    {kLinear, linear},
    {kSoftmax, softmax},
    {kLogSoftmax, softmax},
    {kSoftmaxGradient, softmax_gradient},
    {kSoftmaxLoss, cross_entropy},
    {kSoftmaxLossGradient, cross_entropy_gradient},
    {kStandardize, standardize},
    {kStandardizeGradient, standardize_gradient},
    {kNonMaxSuppression, suppress},
};

}  // namespace

RuleTable layer_rules() { return kLayerRules; }

}  // namespace backflow::onnx_export
