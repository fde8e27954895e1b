// The gradient operators in training nets that Caffe2 wrote. They give Caffe2's numbers, even where Backflow's own
// rules differ: here every tied maximum gets the whole gradient.
#include <deque>

#include "ops/caffe2/images.h"
#include "ops/caffe2/pullback.h"
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/channels.h"
#include "ops/normalization.h"
#include "ops/window.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

struct Row {
  std::string_view forward;
  std::string_view inputs;   // Roles, as Pullback reads them.
  std::string_view outputs;  // The forward inputs whose gradients it gives.
  // Supplies stand-ins for forward inputs or, if `outputs` is empty, does all the work.
  void (*adapt)(Pullback&) = nullptr;
  Arity output_count = 1;      // If `outputs` is empty.
  std::string_view name;       // If it is not the forward type and "Gradient".
  std::string_view arguments;  // Beyond those of the forward operator, which it inherits.
};

Value zeros(Value like, Value shape) { return broadcast(scalar_like(like, 0), shape); }
Value zero_unless(Value condition, Value g) { return select(condition, g, scalar_like(g, 0)); }
Value below(Value x, double bound) { return less(x, scalar_like(x, bound)); }
Value above(Value x, double bound) { return less(scalar_like(x, bound), x); }

// For activations that are not given their input: `Rule(g, y, arguments)`.
template <Value (*Rule)(Value, Value, Args)>
void from_output(Pullback& back) {
  back.op.set(Rule(expect_shape(back['G'], shape_of(back['y']), "the gradient"), back['y'], back.op.args));
}

Value relu(Value g, Value y, Args /*args*/) { return emit(kReluGradient, {g, y}); }
Value tanh(Value g, Value y, Args /*args*/) { return emit(kTanhGradient, {g, y}); }
Value sigmoid(Value g, Value y, Args /*args*/) { return emit(kSigmoidGradient, {g, y}); }
Value softplus(Value g, Value y, Args /*args*/) { return g * -emit(kExpm1, {-y}); }
Value reciprocal(Value g, Value y, Args /*args*/) { return g * -(y * y); }
Value reciprocal_root(Value g, Value y, Args /*args*/) { return g * (y * y * y * -0.5); }

Value leaky_relu(Value g, Value y, Args args) {
  const Value scaled = g * args.real("alpha", 0.01);
  return select(below(y, 0), scaled, g);
}

Value elu(Value g, Value y, Args args) {
  const Value scaled = g * (y + args.real("alpha", 1));
  return select(below(y, 0), scaled, g);
}

Value selu(Value g, Value y, Args args) {
  const double scale = args.real("scale", 1.0507009873554805);
  const Value slope = y + scale * args.real("alpha", 1.6732632423543772);
  const Value positive = above(y, 0);
  return g * select(positive, scalar_like(y, scale), slope);
}

Value clip(Value g, Value y, Args args) {
  if (args.has("min")) g = zero_unless(above(y, args.real("min")), g);
  return args.has("max") ? zero_unless(below(y, args.real("max")), g) : g;
}

Value hard_sigmoid(Value g, Value y, Args args) {
  return zero_unless(emit(kAnd, {above(y, 0), below(y, 1)}), g) * args.real("alpha", 0.2);
}

Value softmax(Value g, Value y, Args args) {
  const int64_t axis = args.integer("axis", 1);
  const Value rows = emit(kSoftmaxGradient, {as_rows(g, axis), as_rows(y, axis)});
  return reshape(rows, shape_of(y));
}

void dropout(Pullback& back) {
  Lowering& op = back.op;
  if (op.args.flag("is_test")) return op.set(back['G']);
  if (!back['y']) fail("without is_test it needs the mask");
  const Value kept = cast_like(expect_shape(back['y'], shape_of(back['G']), "the mask"), back['G']);
  op.set(back['G'] * kept * (1 / (1 - op.args.real("ratio", 0.5))));
}

// A probability that is too small for the logarithm still gets a gradient.
void raise_probabilities(Pullback& back) { back['a'] = emit(kMax, {back['a'], scalar_like(back['a'], 1.000001e-20)}); }

void bias_like_scale(Pullback& back) { back['c'] = back['b']; }

void fully_connected(Pullback& back) {
  const Value weight = as_rows(back['b'], back.op.args.integer("axis_w", 1));
  back['c'] = zeros(weight, dimension(weight, back.forward == "FC" ? 0 : 1));
}

void convolution(Pullback& back) {
  if (back.op.args.flag("no_bias")) return back.give("ba");
  back['c'] = zeros(back['b'], dimension(back['G'], Order(back.op.args).channel_axis()));
  back.give("bca");
}

void max_pool(Pullback& back) {
  const Order order(back.op.args);
  Arguments arguments = pool_geometry(back.op.args);
  arguments.emplace_back("all_ties", 1);
  const Value g = order.to_channels_first(back['G']);
  back.op.set(order.from_channels_first(emit(kMaxPoolGradient, {g, order.to_channels_first(back['a'])}, arguments)));
}

// The gradient of the matching sum spreads both g and y over the elements that they came from.
void reduced_extremum(Pullback& back) {
  const std::string sum = std::string(back.forward.substr(0, back.forward.size() - 3)) + "Sum";
  Pullback spread = back;
  spread.forward = sum;
  const Value g = spread.gradients("a")[0];
  spread['G'] = back['y'];
  back.op.set(zero_unless(equal(back['a'], spread.gradients("a")[0]), g));
}

void affine_channel(Pullback& back) {
  if (!back['a'] && back.op.output_count() > 1) fail("the gradient of the scale needs the forward input");
  if (!back['a']) back['a'] = back['G'];
  bias_like_scale(back);
}

// Inputs 3 and 4 are read as the batch's mean and inverse deviation, whatever `is_test` says.
void batch_norm(Pullback& back) {
  Lowering& op = back.op;
  if (op.args.integer("num_batches", 1) != 1) fail("num_batches other than 1 is not supported");
  const Order order(op.args);
  const Value x = order.to_channels_first(back['a']);
  const Value g = order.to_channels_first(back['G']);
  const Value centred = x - per_channel(as_vector(back['d']), x);
  const Value inverse = as_vector(back['e']);
  const Value y = centred * per_channel(inverse, x);
  const Value factor = expect_shape(as_vector(back['b']), shape_of(inverse), "the scale") * inverse;
  op.set(order.from_channels_first(emit(kStandardizeGradient, {g, y, factor})));
  op.set(channel_sums(g * y), 1);
  op.set(channel_sums(g), 2);
}

void input_like_gradient(Pullback& back) { back['a'] = back['G']; }

void unpadded_input(Pullback& back) {
  const auto [top, left, bottom, right] = image_pads(back.op.args);
  std::array<int64_t, 4> added{};
  const int64_t height = Order(back.op.args).height_axis();
  added[height] = top + bottom;
  added[height + 1] = left + right;
  back['a'] = zeros(back['G'], shape_of(expect_rank(back['G'], 4, "the gradient")) - integers(back.op.graph, added));
}

void untiled_input(Pullback& back) {
  const auto setting = [&](char role, const char* name, int64_t fallback) {
    return back[role] ? cast(as_vector(back[role]), DType::kInt64)
                      : integers(back.op.graph, {back.op.args.integer(name, fallback)});
  };
  const Value shape = shape_of(back['G']);
  const Value axes = count_to(shape_of(shape));
  const Value tiled = equal(axes, emit(kGather, {axes, setting('c', "axis", 0)}, {{"wrap", 1}}));
  back['a'] = zeros(back['G'], select(tiled, shape / setting('b', "tiles", 1), shape));
}

// Makes input 0 a stand-in with `count` rows like those of the gradient.
void set_rows(Pullback& back, Value count) { back['a'] = zeros(back['G'], join({count, dimensions(back['G'], 1)})); }

void masked_input(Pullback& back) { set_rows(back, shape_of(back['b'])); }

// The gradient of a bag operator has a row for each index. Role y is anything with so many rows, and b the lengths.
void bag_rows(Pullback& back) {
  set_rows(back, back['y'] ? dimension(back['y'], 0) : as_vector(emit(kReduceSum, {cast(back['b'], DType::kInt64)})));
}

// Roles c, d and y are the weights, the table and the indices.
void weighted_bags(Pullback& back) {
  const Value weights = expect_rank(back['c'], 1, "the weights");
  Pullback sum = back;
  sum.forward = "LengthsSum";
  sum['c'] = Value();
  set_rows(sum, shape_of(weights));
  const Value rows = sum.gradients("a")[0];
  back.op.set(rows * emit(kAlign, {weights, shape_of(rows)}, {{"axis", 0}}));
  if (!back['d']) return;
  back.op.set(reduce(kReduceSum, flatten(rows * emit(kGather, {back['d'], back['y']}), 1), {1}), 1);
}

void batch_gather(Pullback& back) {
  if (back.op.args.has("axis")) back.forward = "Gather";
}

void top_k(Pullback& back) {
  back.op.set(emit(kScatterAddElements, {back['G'], back['y'], shape_of(back['a'])},
                   {{"axis", back.op.args.integer("axis", -1)}}));
}

constexpr Row kRows[]{
    {"Abs", "aG", "a"},
    {"Cos", "aG", "a"},
    {"Erf", "aG", "a"},
    {"Sin", "aG", "a"},
    {"Log1p", "aG", "a"},
    {"Logit", "aG", "a"},
    {"Softsign", "aG", "a"},
    {"Gelu", "Ga", "a"},
    {"Swish", "a_G", "a"},
    {"PRelu", "_Gab", "ab"},
    {"Relu", "yG", "", from_output<relu>},
    {"Tanh", "yG", "", from_output<tanh>},
    {"Sigmoid", "yG", "", from_output<sigmoid>},
    {"Softplus", "yG", "", from_output<softplus>},
    {"Reciprocal", "yG", "", from_output<reciprocal>},
    {"Rsqrt", "Gy", "", from_output<reciprocal_root>},
    {"LeakyRelu", "yG", "", from_output<leaky_relu>},
    {"Elu", "yG", "", from_output<elu>},
    {"Selu", "yG", "", from_output<selu>},
    {"Clip", "yG", "", from_output<clip>},
    {"HardSigmoid", "yG", "", from_output<hard_sigmoid>},
    {"Softmax", "yG", "", from_output<softmax>},
    {"Dropout", "G Gy", "", dropout, 1, "DropoutGrad"},

    {"Add", "Gab", "ab"},
    {"Sub", "Gab", "ab"},
    {"Mul", "Gab", "ab"},
    {"Div", "Gab_", "ab"},
    {"ElementwiseLinear", "Gab", "abc", bias_like_scale},
    {"FC", "abG", "bca", fully_connected},
    {"FCTransposed", "abG", "bca", fully_connected},

    {"Conv", "abG", "", convolution, {1, 3}, "", "no_bias"},
    {"Conv1D", "abG", "", convolution, {1, 3}, "", "no_bias"},
    {"Conv2D", "abG", "", convolution, {1, 3}, "", "no_bias"},
    {"Conv3D", "abG", "", convolution, {1, 3}, "", "no_bias"},
    {"ConvTranspose", "abG", "", convolution, {1, 3}, "", "no_bias"},
    {"MaxPool", "a_G", "", max_pool},
    {"MaxPool1D", "a_G", "", max_pool},
    {"MaxPool2D", "a_G", "", max_pool},
    {"MaxPool3D", "a_G", "", max_pool},
    {"AveragePool", "a_G", "a"},
    {"AveragePool1D", "a_G", "a"},
    {"AveragePool2D", "a_G", "a"},
    {"AveragePool3D", "a_G", "a"},
    {"ChannelShuffle", "G", "a", input_like_gradient},
    {"PadImage", "G", "a", unpadded_input},
    {"ResizeNearest", "Ga Gab", "a"},

    {"SpatialBN", "abGde", "", batch_norm, 3},
    {"InstanceNorm", "abcG abcG_ abcG__", "abc"},
    {"GroupNorm", "Gabc__", "abc"},
    {"LayerNorm", "G___a G___ab", "abc", bias_like_scale},
    {"RMSNorm", "Gab_", "abc", bias_like_scale},
    {"AffineChannel", "Gb Gab", "abc", affine_channel},
    {"LRN", "a_G", "a"},
    {"Normalize", "aG", "a"},
    {"LSTMUnit", "abcde__GH abcd__GH", "abc"},
    {"GRUUnit", "abcd_G abc_G", "ab"},

    {"AveragedLoss", "aG", "a"},
    {"SoftmaxWithLoss", "ab_H abc_H", "a"},
    {"LabelCrossEntropy", "abG", "a", raise_probabilities},
    {"CrossEntropy", "abG", "a", raise_probabilities},
    {"SigmoidCrossEntropyWithLogits", "Gab", "a"},
    {"SquaredL2Distance", "abG", "ab"},
    {"L1Distance", "abG", "ab"},
    {"DotProduct", "abG", "ab"},
    {"CosineSimilarity", "abG", "ab"},

    {"SumElements", "aG", "a"},
    {"LpNorm", "aG", "a"},
    {"ReduceSum", "Ga_", "a"},
    {"ReduceMean", "Ga_", "a"},
    {"ReduceL2", "Ga_", "a"},
    {"ReduceMax", "Gay", "", reduced_extremum},
    {"ReduceMin", "Gay", "", reduced_extremum},
    {"ReduceFrontSum", "Ga Gab", "a"},
    {"ReduceFrontMean", "Ga Gab", "a"},
    {"ReduceFrontMax", "Gay Gayb", "", reduced_extremum},
    {"ReduceBackSum", "Ga Gab", "a"},
    {"ReduceBackMean", "Ga Gab", "a"},
    {"ReduceBackMax", "Gay Gayb", "", reduced_extremum},

    {"Slice", "aG abcG", "a"},
    {"Tile", "G Gb Gbc", "a", untiled_input},
    {"Expand", "Ga", "", [](Pullback& back) { back.op.set(sum_to(back['G'], shape_of(back['a']))); }},
    {"BatchGather", "abG", "a", batch_gather, 1, "", "axis wrap_indices dense_gradient"},
    {"BooleanMask", "bG", "a", masked_input},
    {"TopK", "Gya", "", top_k},
    {"UnsortedSegmentSum", "Gb", "", [](Pullback& back) { back.op.set(emit(kGather, {back['G'], back['b']})); }},

    {"LengthsSum", "Gb", "a", bag_rows},
    {"LengthsSum", "Gb", "a", bag_rows, 1, "SparseLengthsSumGradient"},
    {"LengthsSum", "Gby", "a", bag_rows, 1, "LengthsIndicesInGradientSumGradient"},
    {"LengthsSum", "Gby", "a", bag_rows, 1, "SparseLengthsIndicesInGradientSumGradient"},
    {"LengthsMean", "Gb", "a", bag_rows},
    {"LengthsMean", "Gb", "a", bag_rows, 1, "SparseLengthsMeanGradient"},
    {"LengthsMean", "Gby", "a", bag_rows, 1, "LengthsIndicesInGradientMeanGradient"},
    {"LengthsMean", "Gby", "a", bag_rows, 1, "SparseLengthsIndicesInGradientMeanGradient"},
    {"LengthsMax", "yGba", "", reduced_extremum, 1, "LengthsMaxWithMainInputAndForwardOutputGradient"},
    {"SparseLengthsWeightedSum", "cGb", "", weighted_bags},
    {"SparseLengthsWeightedSum", "cGby", "", weighted_bags, 1, "SparseLengthsIndicesInGradientWeightedSumGradient"},
    {"SparseLengthsWeightedSum", "cGbdy", "", weighted_bags, 2,
     "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient"},
};

void elementwise_extremum(Lowering& op) {
  if (op.input_count() != op.output_count() + 2) fail("it takes y, its gradient, and an input for each output");
  const Value shape = shape_of(op.input(0));
  const Value g = expect_shape(op.input(1), shape, "the gradient");
  for (size_t i = 0; i < op.output_count(); ++i) {
    op.set(zero_unless(equal(expect_shape(op.input(i + 2), shape, "each input"), op.input(0)), g), i);
  }
}

void mean_gradient(Lowering& op) {
  const Value share = op.input(0) * (1 / static_cast<double>(op.output_count()));
  for (size_t i = 0; i < op.output_count(); ++i) op.set(share, i);
}

void weighted_sum_gradient(Lowering& op) {
  const size_t terms = op.input_count() / 2;
  const bool of_weights = op.args.flag("grad_on_w");
  if (op.input_count() % 2 != 1 || op.output_count() != (of_weights ? 2 : 1) * terms) {
    fail("it takes a gradient and pairs, and gives one output for each pair, or two with grad_on_w");
  }
  const Value g = op.input(0);
  for (size_t i = 0; i < terms; ++i) {
    const Value weight = op.input(2 * i + 2);
    op.set(g * as_scalar(weight), i);
    if (!of_weights) continue;
    const Value total = emit(kReduceSum, {g * expect_shape(op.input(2 * i + 1), shape_of(g), "each term")});
    op.set(reshape(total, shape_of(weight)), terms + i);
  }
}

void sparse_to_dense(Lowering& op) {
  const Value indices = expect_rank(op.input(0), 1, "the indices");
  const int64_t stated = op.args.integer("output_first_dim", 0);
  Value count = integers(op.graph, {stated});
  if (op.has_input(2)) {
    count = dimension(op.input(2), 0);
    if (stated > 0) count = dimension(expect_shape(count_to(count), integers(op.graph, {stated}), "the rows"), 0);
  } else if (stated <= 0) {
    const Value one = integers(op.graph, {1});
    count = emit(kRelu, {emit(kReduceMax, {cast(indices, DType::kInt64)}) + one});
  }
  op.set(emit(kScatterAdd, {op.input(1), indices, join({count, dimensions(op.input(1), 1)})}));
}

// Those whose inputs are not a fixed list, and the helpers that only backward passes use.
constexpr OperatorType kOthers[]{
    {"MaxGradient", "(y, g, x...): the gradient of Max.", {3, kMany}, {1, kMany}, "", elementwise_extremum},
    {"MinGradient", "(y, g, x...): the gradient of Min.", {3, kMany}, {1, kMany}, "", elementwise_extremum},
    {"MeanGradient", "The gradient of Mean.", 1, {1, kMany}, "", mean_gradient},
    {"WeightedSumGradient", "The gradient of WeightedSum.", {3, kMany}, {1, kMany}, "grad_on_w", weighted_sum_gradient},
    {"ZeroGradient", "Does nothing. It marks a blob for Caffe2's gradient builder.", 1, 0, "", [](Lowering&) {}},
    {"CopyOnDeviceLike", "(x, like): x.", 2, 1, "", [](Lowering& op) { op.set(op.input(0)); }},
    {"SparseToDense",
     "(indices, rows, [like]): zeros, with each row added at its index.",
     {2, 3},
     1,
     "output_first_dim dense_gradient",
     sparse_to_dense},
};

bool is_named(const Row& row, std::string_view type) {
  if (!row.name.empty()) return type == row.name;
  return type.starts_with(row.forward) && type.substr(row.forward.size()) == "Gradient";
}

void lower_row(Lowering& op) {
  const Row& row = *std::ranges::find_if(kRows, [&](const Row& candidate) { return is_named(candidate, op.op.type); });
  Pullback back(op, row.forward, row.inputs);
  if (row.adapt != nullptr) row.adapt(back);
  if (!row.outputs.empty()) back.give(row.outputs);
}

Arity input_count(std::string_view roles) {
  Arity arity(kMany, 0);
  for (size_t start = 0; start < roles.size();) {
    const size_t end = std::min(roles.find(' ', start), roles.size());
    arity = {std::min(arity.least, static_cast<int>(end - start)), std::max(arity.most, static_cast<int>(end - start))};
    start = end + 1;
  }
  return arity;
}

struct Table {
  Table() : types(std::begin(kOthers), std::end(kOthers)) {
    for (const Row& row : kRows) {
      const std::string_view inherited = forward_type(row.forward).arguments;
      const char* space = inherited.empty() || row.arguments.empty() ? "" : " ";
      types.push_back({
          .name = row.name.empty() ? keep(fmt::format("{}Gradient", row.forward)) : row.name,
          .doc = keep(fmt::format("The gradient of {}, as Caffe2 writes it.", row.forward)),
          .inputs = input_count(row.inputs),
          .outputs = row.outputs.empty() ? row.output_count : Arity(1, static_cast<int>(row.outputs.size())),
          .arguments = keep(fmt::format("{}{}{}", inherited, space, row.arguments)),
          .lower = lower_row,
      });
    }
  }
  std::string_view keep(std::string text) { return texts.emplace_back(std::move(text)); }

  std::vector<OperatorType> types;
  std::deque<std::string> texts;
};

}  // namespace

OperatorTable gradient_operators() {
  static const Table table;
  return table.types;
}

}  // namespace backflow::caffe2
