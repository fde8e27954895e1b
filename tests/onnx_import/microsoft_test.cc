// The operators that ONNX Runtime's optimisers write. .ci/microsoft_operators.py holds their values against it.
#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

Text fused(const Text& type, const Text& inputs, const Text& outputs, const Text& more = "") {
  return node(type, inputs, outputs, "domain: 'com.microsoft' " + more);
}

Tensor small_ints(const Shape& shape, const std::vector<int32_t>& values) { return Tensor::from(shape, values); }

// With queries of zero, each gets the mean of the values that it may see.
TEST(MicrosoftAttention, SeesWhatEachKindOfMaskAllows) {
  const auto means = [](const Tensor& mask, const Text& more = "") {
    const Net net = load_model(
        graph("x w mask", fused("Attention", "x w - mask", "y", attribute("num_heads", "i: 1") + more), "y"));
    return compiled(net, {{"x", floats({1, 3, 1}, {1, 2, 6})}, {"w", floats({1, 3}, {0, 1, 1})}, {"mask", mask}}, {"y"})
        .at("y")
        .reshaped({3});
  };
  EXPECT_TRUE(is_close(means(small_ints({1}, {2})), floats({3}, {1.5, 1.5, 1.5})));
  EXPECT_TRUE(is_close(means(small_ints({2}, {3, 1})), floats({3}, {4, 4, 4})));
  EXPECT_TRUE(is_close(means(small_ints({1, 3}, {1, 0, 1})), floats({3}, {3.5, 3.5, 3.5})));
  EXPECT_TRUE(is_close(means(small_ints({1, 3, 3}, {0, 0, 1, 1, 1, 0, 0, 1, 0})), floats({3}, {6, 1.5, 2})));
  EXPECT_TRUE(is_close(means(small_ints({1}, {3}), attribute("unidirectional", "i: 1")), floats({3}, {1, 1.5, 3})));
  EXPECT_TRUE(fails_with([&] { means(small_ints({5}, {3, 0, 3, 0, 3})); }, {"only masks of the shapes"}));
}

TEST(MicrosoftAttention, KeepsEachRowsOwnCache) {
  const Text heads = attribute("num_heads", "i: 1") + attribute("kv_num_heads", "i: 1");
  const Net net =
      load_model(graph("q v past last total",
                       fused("GroupQueryAttention", "q v v past past last total", "y keys values", heads), "y values"));
  const TensorMap results = compiled(net,
                                     {{"q", floats({2, 1, 1}, {0, 0})},
                                      {"v", floats({2, 1, 1}, {6, 7})},
                                      {"past", floats({2, 1, 2, 1}, {1, 2, 3, 4})},
                                      {"last", small_ints({2}, {2, 1})},
                                      {"total", small_ints({}, {3})}},
                                     {"y", "values"});
  EXPECT_EQ(results.at("values"), floats({2, 1, 3, 1}, {1, 2, 6, 3, 7, 0}));
  EXPECT_TRUE(is_close(results.at("y"), floats({2, 1, 1}, {3, 5})));
}

TEST(MicrosoftOperators, HaveGradientsAndSurviveANetDef) {
  const Text two_heads = attribute("num_heads", "i: 2");
  const Text nodes =
      fused("EmbedLayerNormalization", "ids - words places - gain shift mask", "x lengths") +
      fused("Attention", "x w - lengths", "a", two_heads) +
      fused("SkipLayerNormalization", "a x gain - shift", "n - - sum", attribute("epsilon", "f: 0.1")) +
      fused("RotaryEmbedding", "n start angles angles", "r") +
      fused("MultiHeadAttention", "r sum n - mask", "m", two_heads + attribute("unidirectional", "i: 1")) +
      fused("GroupQueryAttention", "m r n - - last total angles angles", "g",
            two_heads + attribute("kv_num_heads", "i: 2") + attribute("do_rotary", "i: 1")) +
      node("SimplifiedLayerNormalization", "g gain", "s") + fused("FastGelu", "s shift", "f") +
      fused("FusedMatMul", "f x", "y", attribute("transB", "i: 1"));
  const Net net =
      parse_net(to_text(load_model(graph("ids words places gain shift mask w start angles last total", nodes, "y"))));
  const TensorMap inputs{{"ids", small_ints({1, 3}, {2, 0, 1})},
                         {"mask", small_ints({1, 3}, {1, 1, 0})},
                         {"words", random_tensor({3, 4}, 1)},
                         {"places", random_tensor({3, 4}, 2)},
                         {"gain", random_tensor({4}, 3)},
                         {"shift", random_tensor({4}, 4)},
                         {"w", random_tensor({4, 12}, 5)},
                         {"angles", random_tensor({4, 1}, 6)},
                         {"start", ints({1})},
                         {"last", small_ints({1}, {2})},
                         {"total", small_ints({}, {3})}};
  EXPECT_TRUE(gradients_hold(net, inputs, {.losses = {"y"}, .wrt = {"words", "w", "gain", "shift"}}, 1));
}

TEST(MicrosoftOperators, RefuseWhatTheyLackByName) {
  const auto load_and_run = [](const Text& nodes) {
    compiled(load_model(graph("x", nodes, "y")), {{"x", random_tensor({1, 3, 3}, 1)}}, {"y"});
  };
  const Text head = attribute("num_heads", "i: 1");
  EXPECT_TRUE(
      fails_with([&] { load_and_run(fused("MatMulNBits", "x x x", "y")); }, {"MatMulNBits (domain com.microsoft)"}));
  EXPECT_TRUE(fails_with([&] { load_and_run(fused("Attention", "x x", "y", head + attribute("do_rotary", "i: 1"))); },
                         {"\"do_rotary\" is not supported"}));
  EXPECT_TRUE(fails_with([&] { load_and_run(fused("MultiHeadAttention", "x x x - - - - - x", "y", head)); },
                         {"\"past_sequence_length\" is not supported"}));
  EXPECT_TRUE(
      fails_with([&] { load_and_run(fused("FusedGemm", "x x", "y", attribute("activation", "s: 'ScaledTanh'"))); },
                 {"ScaledTanh"}));
}

}  // namespace
}  // namespace backflow::test
