// ONNX's normalisations.
#include "ops/onnx/norms.h"

#include "ops/channels.h"
#include "ops/layer_norm.h"
#include "ops/normalization.h"
#include "ops/onnx/tables.h"
#include "ops/window.h"

namespace backflow::onnx {
namespace {

double epsilon_of(Args args) {
  const double epsilon = args.real("epsilon", 1e-5F);
  if (!(epsilon >= 0)) fail("epsilon must not be negative, but is {}", epsilon);
  return epsilon;
}

Value scale_and_shift(Value x, Value scale, Value bias) {
  const Value scaled = x * per_channel(cast_like(scale, x), x);
  return scaled + per_channel(cast_like(bias, x), x);
}

bool is_training(const Lowering& op) {
  if (opset(op) < 7) return !op.args.flag("is_test");
  return opset(op) < 14 ? op.output_count() > 1 : op.args.flag("training_mode");
}

void batch_norm(Lowering& op) {
  // Without `spatial`, each element of an example is a channel.
  const bool spatial = op.args.flag("spatial", true);
  const auto channels = [&](size_t i) { return spatial ? op.input(i) : as_vector(op.input(i)); };
  // A vector is one channel.
  const Value two = integers(op.graph, {2});
  const Value lacking = count_from(emit(kMin, {rank_of(op.input(0)), two}), two);
  const Value x = spatial ? emit(kUnsqueeze, {op.input(0), lacking}) : flatten(op.input(0), 1);
  const auto finish = [&](Value y) {
    op.set(spatial ? emit(kSqueeze, {y, lacking}) : reshape(y, shape_of(op.input(0))));
  };
  const double epsilon = epsilon_of(op.args);
  if (!is_training(op)) {
    const Value inverse = per_channel(inverse_deviation(cast_like(channels(4), x), epsilon), x);
    const Value factor = per_channel(cast_like(channels(1), x), x) * inverse;
    const Value scaled = (x - per_channel(cast_like(channels(3), x), x)) * factor;
    return finish(scaled + per_channel(cast_like(channels(2), x), x));
  }
  const auto [y, mean, variance, factor] = standardize_channels(x, epsilon);
  const Value scale = channels(1);
  finish(scale_and_shift(y, scale, channels(2)));
  const double momentum = op.args.real("momentum", 0.9F);
  for (size_t i = 1; i < op.output_count(); ++i) {
    const Value running = op.input(4 - i % 2);
    const Value latest = reshape(cast_like(i % 2 == 1 ? mean : variance, running), shape_of(running));
    const Value kept = running * momentum;
    op.set(i < 3 ? kept + latest * (1 - momentum) : latest, i);
  }
}

// Over all but the first two axes.
Value standardized_instances(Value x, double epsilon) {
  return reshape(standardize_rows(flatten(x, 2), epsilon).y, shape_of(x));
}

void instance_norm(Lowering& op) {
  op.set(scale_and_shift(standardized_instances(op.input(0), epsilon_of(op.args)), op.input(1), op.input(2)));
}

void group_norm(Lowering& op) {
  const int64_t count = op.args.integer("num_groups");
  if (count < 1) fail("the group count must be positive, not {}", count);
  const Value x = op.input(0);
  const Value groups = integers(op.graph, {count});
  const Value shape = join({dimension(x, 0), groups, dimension(x, 1) / groups, dimensions(x, 2)});
  const Value grouped = reshape(in_precision(x, op.args, "stash_type"), shape);
  Value y = cast_like(standardized_instances(grouped, epsilon_of(op.args)), x);
  const bool per_group = opset(op) < 21;
  if (per_group) y = scale_and_shift(y, op.input(1), op.input(2));
  y = reshape(y, shape_of(x));
  op.set(per_group ? y : scale_and_shift(y, op.input(1), op.input(2)));
}

Arguments row_arguments(Args args) {
  return {{"axis", args.integer("axis", -1)}, exact_real("epsilon", epsilon_of(args))};
}

void layer_norm(Lowering& op) {
  if (op.args.integer("stash_type", 1) != 1) fail("the stash_type must be 1, which is float32");
  const Node& node = op.graph.add(kLayerNorm, op.inputs().first(op.has_input(2) ? 3 : 2), row_arguments(op.args), 3);
  op.set(node.outputs[0]);
  for (size_t i = 1; i < op.output_count(); ++i) op.set(cast(node.outputs[i], DType::kFloat32), i);
}

void rms_norm(Lowering& op) {
  Arguments arguments = row_arguments(op.args);
  arguments.emplace_back("rms", 1);
  const Value scale = in_precision(op.input(1), op.args, "stash_type");
  const Node& node = op.graph.add(kLayerNorm, {cast_like(op.input(0), scale), scale}, std::move(arguments), 3);
  op.set(scale == op.input(1) ? node.output() : cast_like(node.output(), op.input(1)));
}

void lp_norm(Lowering& op) {
  const int64_t p = op.args.integer("p", 2);
  if (p != 1 && p != 2) fail("p must be 1 or 2, not {}", p);
  const Value x = op.input(0);
  const Value norm = lp_norms(x, integers(op.graph, {op.args.integer("axis", -1)}), static_cast<double>(p));
  const Value vanishes = equal(norm, scalar_like(x, 0));
  op.set(x / select(vanishes, scalar_like(x, kInfinity), norm));
}

void mean_variance_norm(Lowering& op) {
  const Value x = op.input(0);
  const Value axes = op.args.has("axes") ? integers(op.graph, op.args.integers("axes")) : integers(op.graph, {0, 2, 3});
  const bool over_all = op.args.has("axes") && op.args.integers("axes").empty();
  const auto over_axes = [&](const Primitive& reduction, Value of) {
    return over_all ? emit(reduction, {of}) : emit(reduction, {of, axes}, {{"keep_dims", 1}});
  };
  // The second mean is what the first lost to rounding.
  const Value rough = x - over_axes(kReduceMean, x);
  const Value deviation = rough - over_axes(kReduceMean, rough);
  const Value dims = over_all ? shape_of(x) : emit(kGather, {shape_of(x), axes}, {{"wrap", 1}});
  const Value root_of_count = emit(kSqrt, {cast_like(emit(kReduceProd, {dims}), x)});
  op.set(deviation / (over_axes(kReduceNorm, deviation) / root_of_count + 1e-9));
}

// The mean square over neighbouring channels is a pool over an image whose rows are the channels.
void local_response_norm(Lowering& op) {
  const int64_t size = op.args.integer("size");
  if (size < 1) fail("the size must be positive, not {}", size);
  const Value x = op.input(0);
  const Value image = join({dimension(x, 0), integers(op.graph, {1}), dimension(x, 1), dimension(flatten(x, 2), 1)});
  const Value means = emit(kAveragePool, {reshape(x * x, image)},
                           {{"kernel", {size, 1}}, {"pads", {(size - 1) / 2, 0, size / 2, 0}}, {"count_padding", 1}});
  const Value scale = affine(reshape(means, shape_of(x)), op.args.real("alpha", 1e-4F), op.args.real("bias", 1));
  op.set(x * emit(kExp, {emit(kLog, {scale}) * -op.args.real("beta", 0.75)}));
}

void softmax(Lowering& op, const Primitive& primitive) {
  const Value x = op.input(0);
  if (opset(op) >= 13) return op.set(emit(primitive, {x}, {{"axis", op.args.integer("axis", -1)}}));
  const Value rows = emit(kFlatten, {x}, {{"axis", op.args.integer("axis", 1)}, {"strict", 1}});
  op.set(reshape(emit(primitive, {rows}), shape_of(x)));
}

}  // namespace

Value lp_norms(Value x, Value axes, double p) {
  if (!(p > 0)) fail("p must be positive, not {}", p);
  if (p == 1) return emit(kReduceSum, {emit(kAbs, {x}), axes}, {{"keep_dims", 1}});
  return emit(kReduceNorm, {x, axes}, {{"keep_dims", 1}, {"p", p}});
}

Value in_precision(Value x, Args args, std::string_view name) {
  enum : int64_t { kFloat = 1, kFloat16 = 10, kDouble = 11, kBfloat16 = 16 };
  const int64_t type = args.integer(name, kFloat);
  if (type == kDouble) return cast(x, DType::kFloat64);
  if (type != kFloat && type != kFloat16 && type != kBfloat16)
    fail("{} is {}, which is no float type", quote(name), type);
  return x;
}

OperatorTable norm_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "BatchNormalization",
       .doc = "(x, scale, bias, mean, variance) -> (y, [mean, variance]): normalises each channel by the given moments "
              "or, in `training_mode`, by the batch's, which the given ones follow.",
       .inputs = 5,
       .outputs = {1, 5},
       .arguments = "epsilon momentum training_mode spatial is_test consumed_inputs",
       .lower = batch_norm},
      {.name = "InstanceNormalization",
       .doc = "(x, scale, bias): normalises each channel of each example.",
       .inputs = 3,
       .arguments = "epsilon consumed_inputs",
       .lower = instance_norm},
      {.name = "GroupNormalization",
       .doc = "(x, scale, bias): normalises each group of channels of each example.",
       .inputs = 3,
       .arguments = "num_groups epsilon stash_type",
       .lower = group_norm},
      {.name = "LayerNormalization",
       .doc = "(x, scale, [bias]) -> (y, [mean, 1 / deviation]): normalises over the axes from `axis` on.",
       .inputs = {2, 3},
       .outputs = {1, 3},
       .arguments = "axis epsilon stash_type",
       .lower = layer_norm},
      {.name = "RMSNormalization",
       .doc = "(x, scale): divides by the root mean square over the axes from `axis` on.",
       .inputs = 2,
       .arguments = "axis epsilon stash_type",
       .lower = rms_norm},
      {.name = "LpNormalization",
       .doc = "Divides by the p-norm along `axis`. Zeros stay zeros.",
       .arguments = "axis p",
       .lower = lp_norm},
      {.name = "MeanVarianceNormalization",
       .doc = "Brings x to mean 0 and variance 1 over `axes`.",
       .arguments = "axes",
       .lower = mean_variance_norm},
      {.name = "LRN",
       .doc = "x / (bias + alpha * the mean square over `size` channels)^beta",
       .arguments = "size alpha beta bias",
       .lower = local_response_norm},
      {.name = "Softmax",
       .doc = "exp(x), scaled to sum to 1 along `axis` or, before opset 13, over the axes from it on.",
       .arguments = "axis",
       .lower = [](Lowering& op) { softmax(op, kSoftmax); }},
      {.name = "LogSoftmax",
       .doc = "The logarithm of Softmax.",
       .arguments = "axis",
       .lower = [](Lowering& op) { softmax(op, kLogSoftmax); }},
  };
  return kTable;
}

}  // namespace backflow::onnx
