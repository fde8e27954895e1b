// Masks, and numbers that are huge, tiny or close together. The interpreter, the plan and an export each keep the
// digits.
#include <cmath>

#include <fmt/format.h>

#include "tests/export/round_trip.h"
#include "tests/onnx_ops/rows.h"

namespace backflow::test {
namespace {

constexpr float kMasked = -INFINITY;

// Unlike is_close(), it is as strict with small numbers as with large ones.
testing::AssertionResult keeps_digits(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  const auto agree = [](double a, double b) {
    return a == b || (std::isfinite(b) && std::abs(a - b) <= 2e-5 * std::abs(b));
  };
  if (std::ranges::equal(got, wanted, agree)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << to_string(actual) << " is not " << to_string(expected);
}

// After `=>` stand the result, and the gradient of its first element, or of all, by the first input.
enum class Seeded : uint8_t { kAll, kFirst };

void check_extreme(std::string_view text, std::string_view domain, Seeded seeded, bool exports = true) {
  SCOPED_TRACE(text);
  Row row(text);
  row.op.outputs.resize(1);
  row.op.domain = domain;
  if (domain.empty()) row.op.version = 0;
  const std::vector<Tensor> expected = row.expected();
  std::vector<double> seed(expected[0].size(), seeded == Seeded::kAll ? 1 : 0);
  seed[0] = 1;
  row.inputs["seed"] = Tensor::from(expected[0].shape(), seed).cast(expected[0].dtype());
  const auto [net, gradients] = differentiate(row.net(), {{Loss("y0", "seed")}, {"x0"}});
  const Names fetch{"y0", gradients[0].name};
  std::vector<TensorMap> runs{interpreted(net, row.inputs, fetch), compiled(net, row.inputs, fetch)};
  if (exports) runs.push_back(compiled(exported(net, {.examples = row.inputs, .fetch = fetch}), row.inputs, fetch));
  for (TensorMap& run : runs) {
    for (size_t i = 0; i < fetch.size(); ++i) EXPECT_TRUE(keeps_digits(run[fetch[i]], expected[i]));
  }
}

TEST(Extremes, ActivationsKeepTheirDigits) {
  for (const char* domain : {"", "onnx"}) {
    for (const char* text : {
             "Elu : f(4) -1e-8 -1e-30 -30 -inf => f(4) -1e-8 -1e-30 -1 -1 ; f(4) 1 1 9.357623e-14 0",
             "Selu : f(1) -1e-8 => f(1) -1.7580993e-8 ; f(1) 1.7580993",
             "Softsign : f(3) 99999 -1e15 inf => f(3) .99999 -1 1 ; f(3) 1e-10 1e-30 0",
         }) {
      check_extreme(text, domain, Seeded::kAll);
    }
    // ONNX has only Erf, which cancels there.
    check_extreme("Gelu : f(3) -10 -1e30 1e30 => f(3) -7.619853e-23 0 1e30 ; f(3) -7.6184e-22 0 1", domain,
                  Seeded::kAll, false);
  }
  for (const char* text : {
           "Celu alpha=2.0 : f(1) -1e-8 => f(1) -1e-8 ; f(1) 1",
           "Gelu approximate=tanh : f(3) -6 -1e30 1e30 => f(3) -8.439647e-11 0 1e30 ; f(3) -7.709974e-10 0 1",
           "Asinh : f(1) 1e25 => f(1) 58.257774 ; f(1) 1e-25",
           "Acosh : f(1) 1e25 => f(1) 58.257774 ; f(1) 1e-25",
       }) {
    check_extreme(text, "onnx", Seeded::kAll);
  }
}

TEST(Extremes, NormsNeitherOverflowNorVanish) {
  for (const char* domain : {"", "onnx"}) {
    for (const char* text : {
             "ReduceL2@17 axes=(1) : f(3,2) 3e30 -4e30 3e-30 4e-30 0 0 => f(3,1) 5e30 5e-30 0 ; f(6) .6 -.8 .6 .8 0 0",
             "ReduceL2@17 axes=(0) : f(2,2) 3e30 3e-30 4e30 4e-30 => f(1,2) 5e30 5e-30 ; f(4) .6 .6 .8 .8",
             "ReduceL2@17 axes=(1) : d(2,2) 3e200 4e200 3e-200 4e-200 => d(2,1) 5e200 5e-200 ; d(4) .6 .8 .6 .8",
         }) {
      check_extreme(text, domain, Seeded::kAll);
    }
  }
  for (const char* text : {
           "LpNormalization : f(2) 3e-25 4e-25 => f(2) .6 .8 ; f(2) 1.28e24 -9.6e23",
           "GlobalLpPool p=3 : f(1,1,3) 3e20 -4e20 5e20 => f(1,1,1) 6e20 ; f(3) .25 -.4444444 .6944444",
           "LpPool p=3 kernel_shape=(3) : f(1,1,3) 3e20 -4e20 5e20 => f(1,1,1) 6e20 ; f(3) .25 -.4444444 .6944444",
           "RMSNormalization : f(2) 1e25 7e25 ; f(2) 1 1 => f(2) .2 1.4 ; f(2) 1.96e-26 -2.8e-27",
       }) {
    check_extreme(text, "onnx", Seeded::kFirst);
  }
  check_extreme("Normalize : f(2) 3e25 4e25 => f(2) .6 .8 ; f(2) 1.28e-26 -9.6e-27", "", Seeded::kFirst);
  check_extreme("CosineSimilarity : f(1,2) 3e25 4e25 ; f(1,2) 1e25 0 => f(1) .6 ; f(2) 1.28e-26 -9.6e-27", "",
                Seeded::kFirst);
}

// 0, 1 and 3, scaled or shifted. Their mean is no float32, and their variance is 14/9.
TEST(Extremes, NormalisationsFindAnyVariance) {
  const std::pair<const char*, const char*> kinds[]{{"0 1e25 3e25", "2.290811e-26 -3.436216e-26 1.145405e-26"},
                                                    {"0 1e-25 3e-25", "2.290811e24 -3.436216e24 1.145405e24"},
                                                    {"5000000 5000001 5000003", ".2290811 -.3436216 .1145405"}};
  for (const auto& kind : kinds) {
    const auto row = [&](const char* head, const char* shape, const char* others) {
      return fmt::format("{0} epsilon=0.0 : f{1}{2}{3} => f{1}-1.069045 -.2672612 1.336306 ; f(3) {4}", head, shape,
                         kind.first, others, kind.second);
    };
    check_extreme(row("LayerNormalization", "(1,3) ", " ; f(3) 1 1 1"), "onnx", Seeded::kFirst);
    check_extreme(row("InstanceNormalization", "(1,1,3) ", " ; f(1) 1 ; f(1) 0"), "onnx", Seeded::kFirst);
    check_extreme(row("LayerNorm", "(1,3) ", ""), "", Seeded::kFirst);
  }
}

TEST(Extremes, LossesKeepTheirDigitsAndTheirMasks) {
  check_extreme(
      "SigmoidCrossEntropyWithLogits : f(4,1) 30 -30 inf -inf ; f(4,1) 1 0 1 0 => f(4) 9.357623e-14 9.357623e-14 0 0 ; "
      "f(4) -9.357623e-14 9.357623e-14 0 0",
      "", Seeded::kAll);
  for (const char* text : {
           "ReduceLogSumExp@17 axes=(1) : f(2,2) -inf -inf 1 -inf => f(2,1) -inf 1 ; f(4) 0 0 1 0",
           "SoftmaxCrossEntropyLoss ignore_index=9 : f(2,2) -inf -inf 1 1 ; i(2) 9 0 => f() .6931472 ; f(4) 0 0 -.5 .5",
           "SoftmaxCrossEntropyLoss : f(2,2) 1 -inf 1 1 ; i(2) 1 0 ; f(2) 1 0 => f() .6931472 ; f(4) 0 0 -.5 .5",
       }) {
    check_extreme(text, "onnx", Seeded::kAll);
  }
}

// The net's "loss" does not depend on row 0 of "x". Masking that row must then change no derivative.
void check_masked_row(Net net, TensorMap inputs, const Names& wrt) {
  net.add("Sin", {"loss"}, {"loss"});
  Names fetch;
  net = with_gradients(net, {{"loss"}, wrt}, 3, fetch);
  inputs["x"] = floats({2, 3}, {1, 2, 3, 0.5, kMasked, -1});
  TensorMap expected = interpreted(net, inputs, fetch);
  inputs["x"] = floats({2, 3}, {kMasked, kMasked, kMasked, 0.5, kMasked, -1});
  const Net file = exported(net, {.examples = inputs, .fetch = fetch});
  for (TensorMap run : {interpreted(net, inputs, fetch), compiled(net, inputs, fetch), compiled(file, inputs, fetch)}) {
    for (const std::string& name : fetch) {
      EXPECT_TRUE(is_close(run[name], expected[name])) << name;
      EXPECT_TRUE(std::ranges::all_of(run[name].values<float>(), [](float v) { return std::isfinite(v); })) << name;
    }
  }
}

TEST(Extremes, AMaskedRowReachesNoDerivative) {
  const auto in_onnx = [](Net net) {
    for (Operator& op : net.operators) op.domain = "onnx";
    return net;
  };
  Net attention;
  attention.add("Softmax", {"x"}, {"p"});
  attention.add("Where", {"sees", "p", "zero"}, {"loss"});
  check_masked_row(in_onnx(attention),
                   {{"sees", Tensor::from<bool>({2, 1}, {false, true})}, {"zero", Tensor::scalar(0.0F)}}, {"x"});

  const TensorMap labelled{{"labels", ints({-1, 2})}, {"w", floats({3}, {1, 2, 3})}};
  const Arguments ignoring{{"ignore_index", -1}, {"reduction", "sum"}};
  Net fused;
  fused.add("SoftmaxCrossEntropyLoss", {"x", "labels", "w"}, {"loss"}, ignoring);
  check_masked_row(in_onnx(fused), labelled, {"x", "w"});
  Net apart;
  apart.add("LogSoftmax", {"x"}, {"logs"});
  apart.add("NegativeLogLikelihoodLoss", {"logs", "labels", "w"}, {"loss"}, ignoring);
  check_masked_row(in_onnx(apart), labelled, {"x", "w"});

  Net weighted;
  weighted.add("SoftmaxWithLoss", {"x", "labels", "w"}, {"p", "loss"});
  check_masked_row(weighted, {{"labels", ints({0, 2})}, {"w", floats({2}, {0, 1})}}, {"x"});
}

TEST(Extremes, AMaskedRowThatIsUsedStillShowsInTheGradient) {
  for (const char* type : {"Softmax", "LogSoftmax"}) {
    Net net;
    net.add(type, {"x"}, {"y"}).domain = "onnx";
    const auto [training, gradients] = differentiate(net, {{Loss("y", "seed")}, {"x"}});
    const TensorMap inputs{{"x", floats({2}, {kMasked, kMasked})}, {"seed", floats({2}, {1, -1})}};
    for (const auto run : {interpreted, compiled}) {
      EXPECT_TRUE(is_close(run(training, inputs, {gradients[0].name})[gradients[0].name], floats({2}, {NAN, NAN})))
          << type;
    }
  }
}

}  // namespace
}  // namespace backflow::test
