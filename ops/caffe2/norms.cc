// Caffe2's normalisation layers.
#include "ops/caffe2/images.h"
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/channels.h"
#include "ops/layer_norm.h"
#include "ops/normalization.h"
#include "ops/window.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

double checked_epsilon(Args args) {
  const double epsilon = args.real("epsilon", 1e-5);
  if (!(epsilon >= 0)) fail("epsilon must not be negative, but is {}", epsilon);
  return epsilon;
}

// Inputs 1 and 2 are the scale and the bias of each channel.
Value scale_and_shift(const Lowering& op, Value x) {
  const Order order(op.args);
  const Value scaled = x * order.per_channel(op.input(1), x);
  return scaled + order.per_channel(op.input(2), x);
}

void batch_norm_for_inference(Lowering& op) {
  if (op.output_count() != 1) fail("with is_test it has one output, not {}", op.output_count());
  const Order order(op.args);
  const Value x = op.input(0);
  const Value scale = order.per_channel(op.input(1), x);
  const Value factor = scale * inverse_deviation(order.per_channel(op.input(4), x), checked_epsilon(op.args));
  const Value scaled = (x - order.per_channel(op.input(3), x)) * factor;
  op.set(scaled + order.per_channel(op.input(2), x));
}

void batch_norm(Lowering& op) {
  if (op.args.integer("num_batches", 1) != 1) fail("num_batches other than 1 is not supported");
  if (op.args.integer("is_test") != 0) return batch_norm_for_inference(op);
  if (op.output_count() != 5) fail("without is_test it has five outputs, not {}", op.output_count());
  const double momentum = op.args.real("momentum", 0.9);
  if (!(momentum >= 0 && momentum <= 1)) fail("the momentum must be between 0 and 1, not {}", momentum);
  const Order order(op.args);
  const double epsilon = checked_epsilon(op.args);
  const Value x = order.to_channels_first(op.input(0));
  const auto [y, mean, variance, factor] = standardize_channels(x, epsilon);
  op.set(scale_and_shift(op, order.from_channels_first(y)));

  const Value count = channel_size(x);
  const Value any = emit(kSign, {count});  // An empty batch changes nothing.
  const auto follow = [&](size_t input, Value latest) {
    const Value running = expect_shape(as_vector(op.input(input)), shape_of(latest), "a running moment");
    const Value kept = running * affine(any, momentum - 1, 1);
    return kept + latest * (1 - momentum);
  };
  op.set(follow(3, mean), 1);
  op.set(follow(4, variance * (count / at_least(count + -1.0, 1))), 2);
  op.set(mean, 3);
  op.set(factor * any, 4);
}

// Standardises each group of channels of each example. 0 groups stand for one group a channel.
void normalize_groups(Lowering& op, int64_t groups) {
  const Order order(op.args);
  const Value x = order.to_channels_first(op.input(0));
  Value grouped = x;
  if (groups != 0) {
    const Value per_group = dimension(x, 1) / integers(op.graph, {groups});
    grouped = reshape(x, join({dimension(x, 0), integers(op.graph, {groups}), per_group, dimensions(x, 2)}));
  }
  const double epsilon = checked_epsilon(op.args);
  const auto [y, mean, variance, factor] = standardize_rows(flatten(grouped, 2), epsilon);
  op.set(scale_and_shift(op, order.from_channels_first(reshape(y, shape_of(x)))));
  if (op.has_output(1)) op.set(reshape(mean, dimensions(grouped, 0, 2)), 1);
  if (op.has_output(2)) op.set(reshape(factor, dimensions(grouped, 0, 2)), 2);
}

void group_norm(Lowering& op) {
  const int64_t groups = op.args.integer("group", 32);
  if (groups < 1) fail("the group count must be positive, not {}", groups);
  normalize_groups(op, groups);
}

void layer_norm(Lowering& op) {
  const bool has_affine = op.args.flag("elementwise_affine");
  if (op.input_count() != (has_affine ? 3 : 1)) fail("it takes 3 inputs with elementwise_affine, and 1 without");
  const Value x = op.input(0);
  const int64_t axis = op.args.integer("axis", 1);
  const double epsilon = checked_epsilon(op.args);
  auto [y, mean, variance, factor] = standardize_rows(as_rows(x, axis), epsilon);
  if (has_affine) {
    const Value width = dimension(y, 2);
    y = y * expect_shape(as_vector(op.input(1)), width, "the scale");
    y = y + expect_shape(as_vector(op.input(2)), width, "the bias");
  }
  op.set(reshape(y, shape_of(x)));
  const Value column = join({dimensions(x, 0, axis), integers(op.graph, {1})});
  op.set(reshape(mean, column), 1);
  op.set(reshape(scalar_like(factor, 1) / factor, column), 2);
}

void root_mean_square_norm(Lowering& op) {
  const int64_t axis = op.args.integer("axis", 1);
  const Value x = op.input(0), rows = as_rows(x, axis), width = dimension(rows, 1);
  const Value scale = expect_shape(as_vector(op.input(1)), width, "the scale");
  const Value bias = expect_shape(as_vector(op.input(2)), width, "the bias");
  const Node& norm =
      op.graph.add(kLayerNorm, {rows, scale, bias}, {exact_real("epsilon", op.args.real("eps", 0)), {"rms", 1}}, 3);
  op.set(reshape(norm.outputs[0], shape_of(x)));
  op.set(reshape(norm.outputs[2], dimensions(x, 0, axis)), 1);
}

// The mean square over neighbouring channels is a pool over an image whose rows are the channels.
void local_response_norm(Lowering& op) {
  const int64_t size = op.args.integer("size");
  if (size < 1 || size % 2 == 0) fail("the size must be odd and positive, not {}", size);
  const Order order(op.args);
  const Value x = order.to_channels_first(expect_rank(op.input(0), 4, "the input"));
  const Value image = join({dimension(x, 0), integers(op.graph, {1}), dimension(x, 1), dimension(flatten(x, 2), 1)});
  const Value means = emit(kAveragePool, {reshape(x * x, image)},
                           {{"kernel", {size, 1}}, {"pads", {size / 2, 0, size / 2, 0}}, {"count_padding", 1}});
  const Value scale = affine(reshape(means, shape_of(x)), op.args.real("alpha", 0), op.args.real("bias", 1));
  op.set(order.from_channels_first(x * emit(kExp, {emit(kLog, {scale}) * -op.args.real("beta", 0)})));
  if (op.has_output(1)) op.set(order.from_channels_first(scale), 1);
}

}  // namespace

OperatorTable norm_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "SpatialBN",
       .doc = "(x, scale, bias, mean, variance) -> (y, [mean, variance, batch mean, 1 / batch deviation]): batch "
              "normalisation, by the given moments if `is_test`, and else by the batch's, which the given ones follow.",
       .inputs = 5,
       .outputs = {1, 5},
       .arguments = "is_test epsilon momentum order num_batches",
       .lower = batch_norm},
      {.name = "InstanceNorm",
       .doc = "(x, scale, bias) -> (y, [mean, 1 / deviation]): normalises each channel of each example.",
       .inputs = 3,
       .outputs = {1, 3},
       .arguments = "epsilon order is_test",
       .lower = [](Lowering& op) { normalize_groups(op, 0); }},
      {.name = "GroupNorm",
       .doc = "(x, scale, bias) -> (y, [mean, 1 / deviation]): normalises each `group` of channels of each example.",
       .inputs = 3,
       .outputs = {1, 3},
       .arguments = "group epsilon order is_test",
       .lower = group_norm},
      {.name = "LayerNorm",
       .doc = "(x, [scale, bias]) -> (y, [mean, deviation]): normalises over the axes from `axis` on.",
       .inputs = {1, 3},
       .outputs = {1, 3},
       .arguments = "axis epsilon elementwise_affine",
       .lower = layer_norm},
      {.name = "RMSNorm",
       .doc = "(x, scale, bias) -> (y, [1 / root]): divides by the root mean square over the axes from `axis` on.",
       .inputs = 3,
       .outputs = {1, 2},
       .arguments = "axis eps",
       .lower = root_mean_square_norm},
      {.name = "LRN",
       .doc = "x -> (y, [scale]): x / scale^beta, where scale = bias + alpha * the mean square over `size` channels.",
       .outputs = {1, 2},
       .arguments = "size alpha beta bias order",
       .lower = local_response_norm},
      {.name = "AffineChannel",
       .doc = "(x, scale, bias): x * scale + bias, with a scale and a bias for each channel.",
       .inputs = 3,
       .arguments = "order is_learnable",
       .lower = [](Lowering& op) { op.set(scale_and_shift(op, op.input(0))); }},
  };
  return kTable;
}

}  // namespace backflow::caffe2
