// Those operators of the domain ai.onnx.ml that are arithmetic: what scikit-learn's pipelines are converted to.
#include <cmath>

#include "ops/functions.h"
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

Value real_list(const Lowering& op, std::string_view name) {
  const std::span<const float> values = op.args.reals(name);
  if (values.empty()) fail("the argument {} is missing", quote(name));
  return constant(op.graph, Tensor::from<float>({std::ssize(values)}, {values.begin(), values.end()}));
}

// A list with one number for all features, or one for each.
Value per_feature(Value list, Value x) { return emit(kAlign, {cast_like(list, x), shape_of(x)}); }

// Whatever these operators are given, they make float32.
Value as_float32(Value x) { return cast(x, DType::kFloat32); }

// A vector is one example.
Value examples_of(Value x) { return flatten(x, -1); }

Value is_nan(Value x) { return emit(kNot, {equal(x, x)}); }

void scaler(Lowering& op) {
  Value y = as_real(op.input(0));
  if (op.args.has("offset")) y = y - per_feature(real_list(op, "offset"), y);
  if (op.args.has("scale")) y = y * per_feature(real_list(op, "scale"), y);
  op.set(as_float32(y));
}

void normalizer(Lowering& op) {
  const Value x = as_real(op.input(0));
  const auto p = static_cast<int64_t>(choice(op.args, "norm", {"MAX", "L1", "L2"}));
  if (p > 0) return op.set(as_float32(lowered("LpNormalization", {x}, {{"p", p}})));
  const Value largest = reduce(kReduceMax, x, {-1}, true);
  const Value vanishes = equal(largest, scalar_like(x, 0));
  op.set(as_float32(x / select(vanishes, scalar_like(x, 1), largest)));
}

void binarizer(Lowering& op) {
  const Value x = as_real(op.input(0));
  const Value checked = require(x, equal(x, x), "the input holds a NaN");
  op.set(cast_like(less(scalar_like(x, op.args.real("threshold", 0)), checked), op.input(0)));
}

void imputer(Lowering& op) {
  const Value x = op.input(0);
  const std::span<const int64_t> whole = op.args.integers("imputed_value_int64s");
  if (!whole.empty()) {
    const Value is_gap = equal(cast(x, DType::kInt64), number(op.graph, op.args.integer("replaced_value_int64", 0)));
    return op.set(select(is_gap, per_feature(integers(op.graph, whole), x), x));
  }
  const double gap = op.args.real("replaced_value_float", 0);
  const Value is_gap = std::isnan(gap) ? is_nan(x) : equal(x, float_like(x, gap));
  op.set(select(is_gap, per_feature(real_list(op, "imputed_value_floats"), x), x));
}

void extract_features(Lowering& op) {
  const Value picked = gather(op.input(0), as_vector(op.input(1)), -1);
  const Value axes_to_add = count_to(emit(kRelu, {plus(-rank_of(picked), 2)}));
  op.set(emit(kUnsqueeze, {picked, axes_to_add}));
}

// Each input is cut, or made up with zeros, to its stated width.
void join_features(Lowering& op) {
  const std::span<const int64_t> widths = op.args.integers("inputdimensions");
  if (widths.size() != op.input_count()) fail("inputdimensions must give a width for each input");
  std::vector<Value> parts;
  for (size_t i = 0; i < widths.size(); ++i) {
    if (widths[i] < 0) fail("inputdimensions must not be negative");
    const Value rows = as_float32(examples_of(op.input(i))), width = integers(op.graph, {widths[i]});
    const Value zeros = broadcast(scalar_like(rows, 0), join({dimension(rows, 0), width}));
    parts.push_back(emit(kSlice, {join({rows, zeros}, 1), integers(op.graph, {0}), width, integers(op.graph, {1})}));
  }
  op.set(join(parts, 1));
}

void encode_one_hot(Lowering& op) {
  const Value categories = integers(op.graph, op.args.integers("cats_int64s"));
  const Value hot = as_float32(equal(unsqueeze(cast(op.input(0), DType::kInt64), -1), categories));
  if (op.args.flag("zeros", true)) return op.set(hot);
  const Value is_known = less(scalar_like(hot, 0), reduce(kReduceSum, hot, {-1}));
  op.set(require(hot, is_known, "the input holds a value that is none of the categories"));
}

// The keys or the values of a LabelEncoder.
Value encoder_list(const Lowering& op, const std::string& stem) {
  if (op.args.has(stem + "_tensor")) return as_vector(constant(op.graph, op.args.tensor(stem + "_tensor")));
  const std::span<const int64_t> whole = op.args.integers(stem + "_int64s");
  return whole.empty() ? real_list(op, stem + "_floats") : integers(op.graph, whole);
}

void encode_labels(Lowering& op) {
  const Value keys = encoder_list(op, "keys");
  const Value values = expect_shape(encoder_list(op, "values"), shape_of(keys), "the values");
  Value fallback;
  if (op.args.has("default_tensor")) {
    fallback = as_scalar(constant(op.graph, op.args.tensor("default_tensor")));
  } else {
    const Value whole = cast_like(number(op.graph, op.args.integer("default_int64", -1)), values);
    const Value real = scalar_like(values, op.args.real("default_float", -0.0));
    fallback = select(holds_floats(values), real, whole);
  }
  const Value x = unsqueeze(op.input(0), -1);
  const Value both_nan = emit(kAnd, {is_nan(x), is_nan(keys)});
  const Value matches = emit(kOr, {equal(x, keys), both_nan});
  // The last key that matches, counted from 1.
  const Value places = cast(matches, DType::kInt64) * plus(count_to(shape_of(keys)), 1);
  op.set(gather(join({as_vector(fallback), values}), reduce(kReduceMax, places, {-1})));
}

Value transformed(const Lowering& op, Value scores) {
  const std::string_view transform = chosen(op.args, "post_transform", {"NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"});
  if (transform == "SOFTMAX_ZERO") {
    const Value is_zero = equal(scores, scalar_like(scores, 0));
    scores = select(is_zero, scalar_like(scores, -kInfinity), scores);
  }
  return as_float32(transform == "NONE" ? scores : emit(transform == "LOGISTIC" ? kSigmoid : kSoftmax, {scores}));
}

// The coefficients lie row by row, a row for each score.
Value linear_scores(const Lowering& op) {
  const Value x = as_real(examples_of(op.input(0)));
  const Value weights = reshape(cast_like(op.input(1), x), join({integers(op.graph, {-1}), dimension(x, 1)}));
  const Value scores = matmul(x, weights, false, true);
  if (!op.has_input(2)) return scores;
  return scores + expect_shape(cast_like(op.input(2), x), dimension(weights, 0), "the intercepts");
}

Value with_columns(Value scores, int64_t count) {
  return expect_shape(scores, integers(scores.graph(), {-1, count}), "the scores");
}

void linear_regressor(Lowering& op) {
  op.set(transformed(op, with_columns(linear_scores(op), op.args.integer("targets", 1))));
}

void linear_classifier(Lowering& op) {
  const std::span<const int64_t> labels = op.args.integers("classlabels_ints");
  if (labels.size() < 2) fail("classlabels_ints must name at least two classes");
  Value scores = linear_scores(op);
  if (labels.size() == 2) {  // They may share one score, which speaks for the second.
    const Value is_shared = equal(dimension(scores, 1), number(op.graph, 1));
    const Value as_they_are = integers(op.graph, {1, 1});
    scores = scores * cast_like(select(is_shared, integers(op.graph, {-1, 1}), as_they_are), scores);
  }
  scores = with_columns(scores, std::ssize(labels));
  const Value best = emit(kArgMax, {scores}, {{"axis", 1}, {"keep_dims", 0}});
  op.set(gather(integers(op.graph, labels), best));
  op.set(transformed(op, scores), 1);
}

void zip_map(Lowering& op) {
  const size_t classes = op.args.integers("classlabels_int64s").size() + op.args.texts("classlabels_strings").size();
  op.set(with_columns(examples_of(op.input(0)), static_cast<int64_t>(classes)));
}

}  // namespace

OperatorTable classical_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Scaler", .doc = "(x - offset) * scale", .arguments = "offset scale", .lower = scaler},
      {.name = "Normalizer",
       .doc = "Divides each row by its largest element, or by its L1 or L2 norm, unless that is 0.",
       .arguments = "norm",
       .lower = normalizer},
      {.name = "Binarizer", .doc = "1 above `threshold`, and else 0.", .arguments = "threshold", .lower = binarizer},
      {.name = "Imputer",
       .doc = "Puts each feature's imputed value in the place of the replaced one.",
       .arguments = "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64",
       .lower = imputer},
      {.name = "ArrayFeatureExtractor",
       .doc = "(x, indices): those elements along the last axis. A vector gives one row.",
       .inputs = 2,
       .lower = extract_features},
      {.name = "FeatureVectorizer",
       .doc = "Joins the features of its inputs, `inputdimensions` of each.",
       .inputs = {1, kMany},
       .arguments = "inputdimensions",
       .lower = join_features},
      {.name = "OneHotEncoder",
       .doc = "Adds an axis of categories, with 1 at each element's own.",
       .arguments = "cats_int64s zeros",
       .lower = encode_one_hot},
      {.name = "LabelEncoder",
       .doc = "Puts its value in the place of each key, and the default in the place of all else.",
       .arguments = "keys_floats keys_int64s keys_tensor values_floats values_int64s "
                    "values_tensor default_float default_int64 default_string default_tensor",
       .lower = encode_labels},
      {.name = "LinearRegressor",
       .doc = "(x, coefficients, [intercepts]): a linear function of each row for each of the `targets`.",
       .inputs = {2, 3},
       .arguments = "targets post_transform",
       .lower = linear_regressor},
      {.name = "LinearClassifier",
       .doc = "(x, coefficients, [intercepts]) -> (labels, [scores]): the class with the highest linear score.",
       .inputs = {2, 3},
       .outputs = {1, 2},
       .arguments = "classlabels_ints multi_class post_transform",
       .lower = linear_classifier},
      {.name = "ZipMap",
       .doc = "The scores as a matrix, with a column for each class, since there are no maps.",
       .arguments = "classlabels_int64s classlabels_strings",
       .lower = zip_map},
  };
  return kTable;
}

}  // namespace backflow::onnx
