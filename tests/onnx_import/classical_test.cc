// The domain ai.onnx.ml: values by arithmetic, derivatives by finite differences, and training.
#include <backflow/io.h>
#include <backflow/model.h>
#include <backflow/onnx.h>

#include <cmath>
#include <sstream>

#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

// The attributes are separated by semicolons, as in "norm s: 'L1'; targets i: 2".
Text classical(const Text& type, const Text& inputs, const Text& outputs, const Text& attributes) {
  Text more = "domain: 'ai.onnx.ml' ";
  std::istringstream parts(attributes);
  for (Text name, value; parts >> name && std::getline(parts, value, ';');) more += attribute(name, value);
  return node(type, inputs, outputs, more);
}

const Text kThreeClasses = "coefficients floats: [1, 0, 0, 1, 0, 0]; classlabels_ints ints: [4, 7, 9]; ";

TEST(OnnxClassical, ValuesDerivativesAndExports) {
  struct Example {
    Text nodes;
    Tensor x, y;
  };
  const Tensor rows = floats({2, 2}, {3, -4, 1, 2});
  const Tensor logs = floats({1, 2}, {std::log(2.0F), std::log(5.0F)});
  const Text pair = "coefficients floats: [1, 1]; classlabels_ints ints: [4, 7]; ";
  const Example examples[] = {
      {classical("Scaler", "x", "y", "offset floats: [1, 2]; scale floats: 2"), rows, floats({2, 2}, {4, -12, 0, 0})},
      {classical("Scaler", "x", "y", "offset floats: 0.5; scale floats: 2"), ints({1}), floats({1}, {1})},
      {classical("Normalizer", "x", "y", ""), rows, floats({2, 2}, {1, -4.0F / 3, 0.5, 1})},
      {classical("Normalizer", "x", "y", ""), ints({0, -2}), floats({2}, {0, -2})},
      {classical("Normalizer", "x", "y", "norm s: 'L1'"), floats({2}, {1, -3}), floats({2}, {0.25, -0.75})},
      {classical("Normalizer", "x", "y", "norm s: 'L2'"), ints({3, -4}), floats({2}, {0.6, -0.8})},
      {classical("Binarizer", "x", "y", "threshold f: -0.5"), ints({-1, 0}), ints({0, 1})},
      {classical("Imputer", "x", "y", "imputed_value_int64s ints: [8, 9]"), ints({1, 0}), ints({1, 9})},
      {classical("Imputer", "x", "y", "imputed_value_floats floats: 8; replaced_value_float f: 7"), rows, rows},
      {integer("i", 1) + classical("ArrayFeatureExtractor", "x i", "y", ""), rows, floats({2, 1}, {-4, 2})},
      {integer("i", 1) + classical("ArrayFeatureExtractor", "x i", "y", ""), floats({2}, {5, 6}), floats({1, 1}, {6})},
      {classical("FeatureVectorizer", "x x", "y", "inputdimensions ints: [3, 1]"), floats({2}, {5, 6}),
       floats({1, 4}, {5, 6, 0, 5})},
      {classical("OneHotEncoder", "x", "y", "cats_int64s ints: [5, 2]"), ints({2, 3}), floats({2, 2}, {0, 1, 0, 0})},
      {classical("LabelEncoder", "x", "y", "keys_int64s ints: [5, 2]; values_int64s ints: [0, 1]"), ints({2, 3}),
       ints({1, -1})},
      {classical("LabelEncoder", "x", "y", "keys_int64s ints: 2; values_floats floats: 0.5; default_float f: 1.5"),
       ints({2, 3}), floats({2}, {0.5, 1.5})},
      {classical("LinearRegressor", "x", "y",
                 "coefficients floats: [1, 2, 0, 1]; intercepts floats: [5, 0]; targets i: 2"),
       rows, floats({2, 2}, {0, -4, 10, 2})},
      {classical("LinearClassifier", "x", "y p", kThreeClasses), rows, ints({4, 7})},
      {classical("LinearClassifier", "x", "c y", kThreeClasses + "post_transform s: 'SOFTMAX'"), logs,
       floats({1, 3}, {0.25, 0.625, 0.125})},
      {classical("LinearClassifier", "x", "c y", kThreeClasses + "post_transform s: 'SOFTMAX_ZERO'"), logs,
       floats({1, 3}, {2.0F / 7, 5.0F / 7, 0})},
      {classical("LinearClassifier", "x", "y", pair), rows, ints({4, 7})},
      {classical("LinearClassifier", "x", "c y", pair + "post_transform s: 'LOGISTIC'"), logs,
       floats({1, 2}, {1.0F / 11, 10.0F / 11})},
  };
  const Scratch scratch;
  for (const auto& [nodes, x, y] : examples) {
    SCOPED_TRACE(nodes);
    Net net = load_model(graph("x", nodes, "y"));
    export_onnx(net, scratch.path("a.onnx"), {.examples = {{"x", x}}, .fetch = {"y"}});
    EXPECT_TRUE(is_close(interpreted(load_net(scratch.path("a.onnx")), {{"x", x}}, {"y"}).at("y"), y));
    for (const auto engine : {interpreted, compiled}) EXPECT_TRUE(is_close(engine(net, {{"x", x}}, {"y"}).at("y"), y));
    if (!is_float(x.dtype()) || !is_float(y.dtype())) continue;
    net.add("Sin", {"y"}, {"loss"});
    EXPECT_TRUE(gradients_hold(net, {{"x", x}}, {{"loss"}, {"x"}}));
  }
}

TEST(OnnxClassical, AGapThatIsFilledReachesNoGradient) {
  const Net net = load_model(
      graph("x",
            classical("Imputer", "x", "t", "imputed_value_floats floats: [8, 9]; replaced_value_float f: nan") +
                node("Mul", "t t", "y"),
            "y"));
  EXPECT_EQ(compiled(differentiate(net, {{"y"}, {"x"}}).net, {{"x", floats({2}, {3, NAN})}}, {"y", "x_grad"}),
            (TensorMap{{"y", floats({2}, {9, 81})}, {"x_grad", floats({2}, {6, 0})}}));
}

TEST(OnnxClassical, AClassifierShowsItsScoresToACriterionAndTakesNewWeights) {
  const Scratch scratch;
  const Text nodes = classical("LinearClassifier", "x", "c p", kThreeClasses + "post_transform s: 'SOFTMAX'") +
                     classical("Normalizer", "p", "q", "norm s: 'L1'") +
                     classical("ZipMap", "q", "y", "classlabels_int64s ints: [4, 7, 9]");
  const std::string path = scratch.write("a.onnx", model_bytes(graph("x", nodes, "y")));
  // The probability of the right class rounds to 0.
  const TensorMap inputs{{"x", floats({1, 2}, {200, 0})}, {"t", ints({1})}};
  const Net net = with_criterion(load_net(path), Criterion::kCrossEntropy, "t", "y");
  EXPECT_TRUE(is_close(compiled(net, inputs, {"loss"}).at("loss"), floats({}, {200})));
  save_onnx_weights(path, {{"p/coefficients", floats({6}, {0, 0, 0, 0, 1, 0})}}, path);
  EXPECT_EQ(compiled(load_net(path), inputs, {"c"}).at("c"), ints({9}));
}

TEST(OnnxClassical, RefusalsNameTheirCause) {
  const std::pair<Text, const char*> cases[] = {
      {classical("TreeEnsembleRegressor", "x", "y", ""), "TreeEnsembleRegressor (domain ai.onnx.ml)"},
      {classical("Relu", "x", "y", ""), "Relu (domain ai.onnx.ml)"},
      {node("Scaler", "x", "y"), "not supported: Scaler"},
      {classical("LinearClassifier", "x", "y", "classlabels_strings strings: 'cat'"), "Fit the model on integers"},
      {classical("LinearRegressor", "x", "y", "intercepts floats: 1"), "no coefficients"},
      {classical("LinearRegressor", "x", "y", "coefficients floats: [1, 2, 3, 4]"), "the scores must be"},
      {classical("LinearRegressor", "x", "y", "coefficients floats: [1, 2]; post_transform s: 'PROBIT'"), "PROBIT"},
      {classical("Scaler", "x", "y", "scale floats: [1, 2, 3]"), "does not match"},
      {classical("OneHotEncoder", "x", "y", "cats_int64s ints: 1; zeros i: 0"), "none of the categories"},
  };
  for (const auto& [nodes, words] : cases) {
    const Text model = graph("x", nodes, "y");
    EXPECT_TRUE(fails_with([&] { compiled(load_model(model), {{"x", floats({1, 2}, {1, 2})}}, {"y"}); }, {words}));
  }
}

}  // namespace
}  // namespace backflow::test
