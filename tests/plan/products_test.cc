// The rewrites of products.
#include <backflow/train.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/support/nets.h"
#include "tests/support/optimized.h"

namespace backflow::test {
namespace {

void add(Net& net, const char* type, std::vector<std::string> in, std::vector<std::string> out,
         Arguments arguments = {}) {
  net.add(type, std::move(in), std::move(out), std::move(arguments)).domain = "backflow";
}

void reshape(Net& net, const std::string& blob, const std::vector<int64_t>& shape) {
  add(net, "Constant", {}, {"shape"}, {{"value", ints(shape)}});
  add(net, "Reshape", {blob, "shape"}, {blob});
}

// The primitives that are left, other than constants and reshapes.
std::string planned(const Net& net, const TensorMap& inputs, const std::vector<std::string>& results) {
  const Optimized optimized(net, inputs, results);
  std::string text;
  for (const Node* node : optimized.graph().top().nodes) {
    if (node->primitive->name != "Constant" && node->primitive->name != "Reshape")
      text.append(node->primitive->name) += ' ';
  }
  return text;
}

TEST(Products, AttentionReadsAndWritesItsHeadsWhereTheyLie) {
  Net net;
  reshape(net, "x", {2, 5, 3, 4, 6});
  add(net, "Transpose", {"x"}, {"x"}, {{"axes", {2, 0, 3, 1, 4}}});
  add(net, "Split", {"x"}, {"q", "k", "v"}, {{"axis", 0}});
  for (const char* part : {"q", "k", "v"}) reshape(net, part, {2, 4, 5, 6});
  add(net, "Affine", {"q"}, {"q"}, {{"scale", 0.4}});
  add(net, "MatMul", {"q", "k"}, {"s"}, {{"transpose_b", 1}});
  add(net, "Softmax", {"s"}, {"s"}, {{"axis", -1}});
  add(net, "MatMul", {"s", "v"}, {"y"});
  add(net, "Transpose", {"y"}, {"y"}, {{"axes", {0, 2, 1, 3}}});
  const TensorMap inputs{{"x", random_tensor({2, 5, 72}, 1)}, {"dy", random_tensor({2, 5, 4, 6}, 2)}};
  EXPECT_EQ(planned(net, inputs, {"y"}), "StridedProduct Softmax StridedProduct ");
  EXPECT_TRUE(gradients_hold(net, inputs, {.losses = {{"y", "dy"}}, .wrt = {"x"}}, 1));
}

TEST(Products, TheGradientOfATransposedWeightThatABatchSharesIsOneProduct) {
  Net net;
  add(net, "Transpose", {"w"}, {"t"});
  add(net, "MatMul", {"x", "t"}, {"y"});
  const TensorMap inputs{
      {"x", random_tensor({2, 3, 4}, 1)}, {"w", random_tensor({5, 4}, 2)}, {"dy", random_tensor({2, 3, 5}, 3)}};
  const GradientOptions options{.losses = {{"y", "dy"}}, .wrt = {"w"}};
  EXPECT_EQ(planned(differentiate(net, options).net, inputs, {"w_grad"}), "Gemm ");
  EXPECT_TRUE(gradients_hold(net, inputs, options, 1));
}

// With digits that float32 lacks.
TensorMap widened(TensorMap inputs) {
  for (auto& [name, tensor] : inputs) {
    if (!is_float(tensor.dtype())) continue;
    std::vector<double> values = tensor.to_vector<double>();
    for (double& value : values) value *= 1 + 1e-8;
    tensor = Tensor::from(tensor.shape(), values);
  }
  return inputs;
}

TEST(Products, TakeInABiasASumAndAnActivationInFloat64) {
  const TensorMap inputs = widened({{"x", random_tensor({7, 11}, 1)},
                                    {"w", random_tensor({13, 11}, 2)},
                                    {"b", random_tensor({13}, 3)},
                                    {"h", random_tensor({7, 13}, 4)}});
  for (const char* activation : {"Relu", "Tanh", "Sigmoid"}) {
    Net net;
    add(net, "Linear", {"x", "w", "b"}, {"y"});
    add(net, "Add", {"y", "h"}, {"y"});
    add(net, activation, {"y"}, {"y"});
    EXPECT_EQ(planned(net, inputs, {"y"}), "Gemm ");
    EXPECT_TRUE(plan_agrees(net, inputs, {"y"}, 1e-14));
  }
}

TEST(Products, TakeInARowOrAColumnThatIsAddedOrSubtracted) {
  const std::pair<Shape, bool> terms[] = {
      {{6, 6, 1}, true}, {{36}, true}, {{6, 1}, false}, {{6, 1, 1}, false}, {{6, 6, 36}, false}};
  for (const auto& [shape, is_taken] : terms) {
    const TensorMap inputs{
        {"w", random_tensor({36, 5}, 1)}, {"x", random_tensor({5, 36}, 2)}, {"t", random_tensor(shape, 3)}};
    for (const std::string operation : {"Add", "Sub"}) {
      Net net;
      add(net, "MatMul", {"w", "x"}, {"p"});
      reshape(net, "p", {6, 6, 36});
      add(net, operation.c_str(), {"p", "t"}, {"y"});
      if (is_taken) {
        EXPECT_EQ(planned(net, inputs, {"y"}), operation == "Add" ? "Gemm " : "Neg Gemm ");
      }
      EXPECT_TRUE(plan_agrees(net, inputs, {"y"})) << operation << to_string(shape);
      std::ranges::reverse(net.operators.back().inputs);
      EXPECT_TRUE(plan_agrees(net, inputs, {"y"})) << operation << to_string(shape);
    }
  }
}

// The first stays in the cache, and is finished at once. The others are finished strip by strip, and have ragged edges.
TEST(Epilogues, RunTheChainThatFollowsAProduct) {
  Net net;
  add(net, "MatMul", {"x", "w"}, {"p"});
  add(net, "Add", {"p", "bias"}, {"p"});
  add(net, "NormalCdf", {"p"}, {"cdf"});
  add(net, "Mul", {"p", "cdf"}, {"y"});
  add(net, "Mul", {"y", "row"}, {"y"});
  add(net, "Add", {"y", "column"}, {"y"});
  add(net, "Less", {"y", "whole"}, {"is_less"});
  add(net, "Sub", {"y", "whole"}, {"y"});
  for (const auto& [m, n] : {std::pair(45, 190), {7, 9403}, {35, 2203}}) {
    const TensorMap inputs{{"x", random_tensor({2, m, 3}, 1)},   {"w", random_tensor({3, n}, 2)},
                           {"bias", random_tensor({n}, 3)},      {"row", random_tensor({n}, 4)},
                           {"column", random_tensor({m, 1}, 5)}, {"whole", random_tensor({2, m, n}, 6, 5, 6)}};
    EXPECT_EQ(planned(net, inputs, {"y", "p", "cdf", "is_less"}), "FusedChain ");
    EXPECT_TRUE(plan_agrees(net, inputs, {"y"}));
    EXPECT_TRUE(plan_agrees(net, widened(inputs), {"y", "p", "cdf", "is_less"}, 1e-14));
  }
}

TEST(Epilogues, FollowTheLaterOfTwoProductsAndLeaveItsOperandsWhole) {
  Net net;
  add(net, "Sin", {"x"}, {"h"});
  add(net, "Cos", {"x"}, {"residual"});
  add(net, "MatMul", {"h", "u"}, {"gate"});
  add(net, "MatMul", {"h", "v"}, {"up"});
  add(net, "Add", {"up", "residual"}, {"up"});
  add(net, "Mul", {"gate", "up"}, {"y"});
  add(net, "Mul", {"y", "h"}, {"z"});
  const TensorMap inputs{{"x", random_tensor({64, 272}, 1)},
                         {"u", random_tensor({272, 272}, 2, -0.1, 0.1)},
                         {"v", random_tensor({272, 272}, 3, -0.1, 0.1)}};
  EXPECT_EQ(planned(net, inputs, {"y", "z"}), "Sin Gemm Cos FusedChain ");
  EXPECT_TRUE(plan_agrees(net, inputs, {"y", "z"}));
}

TEST(Epilogues, LeaveAProductThatHasAnEarlierReaderOrNoOutputToLieIn) {
  Net net;
  add(net, "MatMul", {"x", "w"}, {"p"});
  add(net, "Softmax", {"p"}, {"s"}, {{"axis", -1}});
  add(net, "Mul", {"p", "s"}, {"y"});
  add(net, "Less", {"p", "bound"}, {"is_less"});
  const TensorMap inputs{
      {"x", random_tensor({128, 2}, 1)}, {"w", random_tensor({2, 128}, 2)}, {"bound", floats({}, {5})}};
  EXPECT_EQ(planned(net, inputs, {"y"}), "Gemm Softmax Mul ");
  EXPECT_EQ(planned(net, inputs, {"is_less"}), "Gemm Less ");
}

TEST(Epilogues, PassOnAnAbsentGradient) {
  Net net, taken, other;
  add(net, "Sin", {"x"}, {"h"});
  add(net, "MatMul", {"h", "w"}, {"p"});
  add(taken, "Cos", {"p"}, {"y"});
  add(other, "Cos", {"x"}, {"y"});
  net.add("If", {"go"}, {}, {{"then_net", taken}, {"else_net", other}});
  const Net training = differentiate(net, {.losses = {{"y", "dy"}}, .wrt = {"x"}}).net;
  for (const double go : {0, 1}) {
    const TensorMap inputs{{"x", random_tensor({1024, 16}, 1)},
                           {"w", random_tensor({16, 16}, 2)},
                           {"dy", random_tensor({1024, 16}, 3)},
                           {"go", Tensor::full(DType::kBool, {}, go)}};
    EXPECT_EQ(planned(training, inputs, {"x_grad"}).find("If Gemm"), std::string::npos);
    EXPECT_TRUE(plan_agrees(training, inputs, {"x_grad"}));
  }
}

TEST(Products, AreNotStoredOnTheirWayToASum) {
  const TensorMap narrow{{"a", random_tensor({9, 11, 13}, 1)}, {"b", random_tensor({9, 11, 13}, 2)}};
  const std::pair<const char*, std::vector<int64_t>> reductions[] = {
      {"ReduceSum", {}}, {"ReduceSum", {1}}, {"ReduceMean", {0, 2}}, {"ReduceMean", {-1}}, {"SumTo", {11, 1}}};
  for (const auto& [reduction, numbers] : reductions) {
    Net net;
    add(net, "Mul", {"a", "b"}, {"p"});
    add(net, "Constant", {}, {"numbers"}, {{"value", ints(numbers)}});
    add(net, reduction, {"p", "numbers"}, {"y"});
    if (numbers.empty()) net.operators.back().inputs.pop_back();
    for (const auto& [inputs, tolerance] : {std::pair(narrow, 1e-5), {widened(narrow), 1e-14}}) {
      EXPECT_EQ(planned(net, inputs, {"y"}), "SumOfProducts ");
      EXPECT_EQ(planned(net, inputs, {"y", "p"}), std::string("Mul ") + reduction + " ");
      EXPECT_TRUE(plan_agrees(net, inputs, {"y"}, tolerance));
    }
  }
}

TEST(Products, ASumIsNegatedInThePlaceOfItsTerms) {
  Net net;
  add(net, "Neg", {"g"}, {"minus"});
  add(net, "Sin", {"g"}, {"other"});
  add(net, "Constant", {}, {"shape"}, {{"value", ints({40})}});
  add(net, "SumTo", {"minus", "shape"}, {"y"});
  const TensorMap inputs{{"g", random_tensor({30, 40}, 1)}};
  EXPECT_EQ(planned(net, inputs, {"y", "other"}).find("Neg"), std::string::npos);
  EXPECT_TRUE(plan_agrees(net, inputs, {"y", "other"}));
  const TensorMap zeros{{"g", Tensor::zeros(DType::kFloat32, {30, 40})}};
  EXPECT_FALSE(std::signbit(compiled(net, zeros, {"y", "other"})["y"].data<float>()[0]));
}

TEST(Products, TheGradientOfASquareDoublesItsSmallerFactor) {
  Net net;
  add(net, "Mul", {"g", "x"}, {"p"});
  add(net, "Sum", {"p", "p"}, {"y"});
  const TensorMap inputs{{"g", random_tensor({30, 1}, 1)}, {"x", random_tensor({30, 40}, 2)}};
  EXPECT_EQ(planned(net, inputs, {"y"}), "Add Mul ");
  EXPECT_EQ(planned(net, inputs, {"y", "p"}), "FusedChain ");
  EXPECT_TRUE(plan_agrees(net, inputs, {"y"}, 0));
}

TEST(Products, TakeThePlaceOfADivisionOnlyIfTheyRoundAlike) {
  const TensorMap inputs{{"x", random_tensor({30, 40}, 1)}};
  for (const auto& [divisor, left] :
       {std::pair(-4.0F, "Mul "), {0.125F, "Mul "}, {3.0F, "Div "}, {0x1p-140F, "Div "}}) {
    Net net;
    add(net, "Constant", {}, {"divisor"}, {{"value", Tensor::scalar(divisor)}});
    add(net, "Div", {"x", "divisor"}, {"y"});
    EXPECT_EQ(planned(net, inputs, {"y"}), left) << divisor;
    EXPECT_TRUE(plan_agrees(net, inputs, {"y"}, 0)) << divisor;
  }
}

TEST(Products, InALoopOfFloat64ArePackedAndStepTheirWeights) {
  Net net;
  net.add_while(
      "go", [](Net& test) { test.add("LT", {"i", "three"}, {"go"}); },
      [](Net& body) {
        body.add("MatMul", {"h", "w"}, {"h"});
        body.add("Gather", {"table", "rows"}, {"found"});
        body.add("Mul", {"h", "found"}, {"h"});
        add(body, "Increment", {"i"}, {"i"});
      });
  const Differentiated training = differentiate(net, {.losses = {"h"}, .wrt = {"w", "table"}});
  const TensorMap inputs = widened({{"h", random_tensor({8, 40}, 1)},
                                    {"w", random_tensor({40, 40}, 2, -0.2, 0.2)},
                                    {"table", random_tensor({50, 40}, 3)},
                                    {"rows", ints({7, 1, 7, 2, 3, 4, 5, 6})},
                                    {"i", Tensor::scalar<int64_t>(0)},
                                    {"three", Tensor::scalar<int64_t>(3)}});
  const Net sgd = Sgd{.rate = 0.1}.apply(training.net, training.gradients);
  const Net momentum = Momentum{.rate = 0.1}.apply(training.net, training.gradients);
  for (const char* node : {"PackMatrix", "ProductStep", "RowsStep"})
    EXPECT_NE(planned(sgd, inputs, {"w", "table"}).find(node), std::string::npos) << node;
  EXPECT_TRUE(plan_agrees(sgd, inputs, {"w", "table"}, 1e-13));
  EXPECT_TRUE(plan_agrees(momentum, inputs, {"w", "table"}, 1e-13));
}

class RandomLayouts {
 public:
  explicit RandomLayouts(unsigned seed) : random_(seed) {
    std::vector<int64_t> a(1 + below(3));
    for (int64_t& dim : a) dim = 1 + below(3);
    std::vector<int64_t> b(a.begin() + below(2), a.end());
    for (int64_t& dim : b) dim = below(5) == 0 ? 1 : dim;
    const size_t rank = a.size() + 2;
    const int64_t m = size(), n = size(), k = size();
    const bool flip_a = below(2) == 0, flip_b = below(2) == 0;
    a.insert(a.end(), {flip_a ? k : m, flip_a ? m : k});
    b.insert(b.end(), {flip_b ? n : k, flip_b ? k : n});
    make("a", a, 4);
    make("b", b, 4);
    add(net, "MatMul", {"a", "b"}, {"y"}, {{"transpose_a", flip_a}, {"transpose_b", flip_b}});
    for (int i = 0; i < 2; ++i) {
      if (below(2) == 0) add(net, "Transpose", {"y"}, {"y"}, {{"axes", order(rank)}});
      if (below(3) == 0) add(net, "Affine", {"y"}, {"y"}, {{"scale", -1.5}});
    }
  }

  Net net;
  TensorMap inputs;

 private:
  int64_t below(size_t count) { return static_cast<int64_t>(random_() % count); }
  int64_t size() { return std::array{1, 2, 6, 8, 19}[below(5)]; }
  std::vector<int64_t> order(size_t rank) {
    std::vector<int64_t> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    std::swap(axes[below(rank)], axes[below(rank)]);
    return axes;
  }

  // Leaves a tensor of this shape in `blob`, after so many changes of layout.
  void make(const std::string& blob, const std::vector<int64_t>& shape, int changes) {
    if (changes == 0) return void(inputs[blob] = random_tensor(Shape(shape), random_()));
    std::vector<int64_t> before = shape;
    const int64_t kind = below(5), axis = below(shape.size());
    if (kind < 2) {
      const std::vector<int64_t> axes = order(shape.size());
      for (size_t i = 0; i < shape.size(); ++i) before[axes[i]] = shape[i];
      make(blob, before, changes - 1);
      add(net, "Transpose", {blob}, {blob}, {{"axes", axes}});
    } else if (kind == 2) {
      const int64_t other = below(shape.size()), factor = before[axis] % 2 == 0 ? 2 : before[axis];
      before[axis] /= factor;
      before[other] *= factor;
      make(blob, before, changes - 1);
      reshape(net, blob, shape);
    } else if (kind == 3) {
      before[axis] *= 2;
      make(blob, before, changes - 1);
      add(net, "Split", {blob}, {"other", blob}, {{"axis", axis}});
    } else {
      make(blob, before, changes - 1);
      add(net, "Constant", {}, {"number"}, {{"value", Tensor::scalar(0.75F)}});
      add(net, "CastLike", {"number", blob}, {"number"});
      add(net, below(2) == 0 ? "Mul" : "Div", {blob, "number"}, {blob});
    }
  }

  std::mt19937 random_;
};

TEST(Products, AgreeWithTheInterpreterThroughRandomLayouts) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    const RandomLayouts made(seed);
    ASSERT_TRUE(plan_agrees(made.net, made.inputs, {"y"}, 1e-4)) << "seed " << seed;
    ASSERT_TRUE(plan_agrees(made.net, widened(made.inputs), {"y"}, 1e-13)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace backflow::test
