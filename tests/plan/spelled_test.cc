// What exporters and lowerings spell in many nodes, and a plan runs as one.
#include <algorithm>
#include <array>
#include <cmath>

#include "tests/support/nets.h"

namespace backflow::test {
namespace {

void spell(Net& net, const char* type, std::vector<std::string> in, const std::string& out, Arguments arguments = {}) {
  net.add(type, std::move(in), {out}, std::move(arguments)).domain = "backflow";
}

bool runs_kernel(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch, const char* name) {
  const ProgramProfile profile;
  compiled(net, inputs, fetch);
  return profile.text().find(name) != std::string::npos;
}

enum class Norm : uint8_t { kLayer, kRms };

Net spelled_norm(Norm kind, int64_t axis = -1) {
  Net net;
  spell(net, "Constant", {}, "axes", {{"value", ints({axis})}});
  for (const auto& [name, value] : {std::pair("one", 1.0F), std::pair("two", 2.0F), std::pair("epsilon", 0.01F)})
    spell(net, "Constant", {}, name, {{"value", Tensor::scalar(value)}});
  spell(net, "ReduceMean", {"x", "axes"}, "mean", {{"keep_dims", 1}});
  kind == Norm::kLayer ? spell(net, "Sub", {"x", "mean"}, "d") : spell(net, "Identity", {"x"}, "d");
  spell(net, "Pow", {"d", "two"}, "squares");
  spell(net, "ReduceMean", {"squares", "axes"}, "variance", {{"keep_dims", 1}});
  spell(net, "Add", {"variance", "epsilon"}, "deviation");
  spell(net, "Sqrt", {"deviation"}, "deviation");
  spell(net, "Div", {"one", "deviation"}, "factor");
  kind == Norm::kLayer ? spell(net, "Div", {"d", "deviation"}, "y") : spell(net, "Mul", {"d", "factor"}, "y");
  spell(net, "Mul", {"gain", "y"}, "y");
  spell(net, "Add", {"y", "bias"}, "y");
  return net;
}

TEST(Spelled, ANormalisationOfRowsIsOneKernel) {
  const TensorMap inputs{
      {"x", random_tensor({2, 33, 33}, 1, 1, 3)}, {"gain", random_tensor({33}, 2)}, {"bias", random_tensor({33}, 3)}};
  for (const Norm kind : {Norm::kLayer, Norm::kRms}) {
    const Net net = spelled_norm(kind);
    EXPECT_TRUE(runs_kernel(net, inputs, {"y"}, "LayerNorm"));
    EXPECT_TRUE(plan_agrees(net, inputs, {"y"}));
    EXPECT_TRUE(plan_agrees(net, inputs, {"y", "mean", "d"}));
    EXPECT_TRUE(plan_agrees(net, inputs, {"y", "variance"}));
    EXPECT_TRUE(plan_agrees(spelled_norm(kind, 1), inputs, {"y"}));
    EXPECT_TRUE(gradients_hold(net, inputs, {.losses = {{"y"}}, .wrt = {"x", "gain"}}, 1));
  }
}

TEST(Spelled, ASquareAndItsGradientNeedNoPower) {
  Net net;
  spell(net, "Constant", {}, "two", {{"value", Tensor::scalar(2.0F)}});
  spell(net, "Pow", {"x", "two"}, "y");
  Tensor x = random_tensor({2000}, 1);
  x.mutable_data<float>()[0] = 0;
  const Differentiated training = differentiate(net, {.losses = {{"y"}}, .wrt = {"x"}});
  EXPECT_TRUE(plan_agrees(training.net, {{"x", x}}, {"y", "x_grad"}, 0));
  EXPECT_FALSE(runs_kernel(training.net, {{"x", x}}, {"y", "x_grad"}, "Select"));
}

TEST(Spelled, AClipIsAMaximumAndAMinimum) {
  Net net;
  spell(net, "Constant", {}, "low", {{"value", Tensor::scalar(-0.25F)}});
  spell(net, "Constant", {}, "high", {{"value", Tensor::scalar(0.5F)}});
  Operator& clip = net.add("Clip", {"x", "low", "high"}, {"y"});
  clip.domain = "onnx";
  clip.version = 13;
  Tensor x = random_tensor({2000}, 1);
  std::ranges::copy(std::array{NAN, INFINITY, -INFINITY, -0.25F, 0.5F}, x.mutable_data<float>());
  EXPECT_FALSE(runs_kernel(net, {{"x", x}}, {"y"}, "Select"));
  EXPECT_TRUE(plan_agrees(differentiate(net, {.losses = {{"y"}}, .wrt = {"x"}}).net, {{"x", x}}, {"y", "x_grad"}, 0));
}

// The cast saturates, so many are extremes.
Tensor random_bytes(const Shape& shape, DType dtype, unsigned seed) {
  const double low = dtype == DType::kInt8 ? -128 : 0;
  return random_tensor(shape, seed, low - 100, low + 355).cast(dtype);
}

TEST(Spelled, BytesAreMultipliedExactlyAsIntegers) {
  struct Sizes {
    Shape a, a_zero, b, b_zero;
  };
  const Sizes sizes[]{{{2, 7, 67}, {}, {67, 45}, {45}},      {{13, 128}, {13}, {128, 32}, {}},
                      {{2, 9, 33}, {2, 9, 1}, {33, 9}, {1}}, {{90}, {}, {90, 70}, {70}},
                      {{16, 16}, {16}, {16, 16}, {16}},      {{300, 400}, {}, {400, 3}, {}}};
  for (const auto& [a, a_zero, b, b_zero] : sizes) {
    for (const DType left : {DType::kUint8, DType::kInt8}) {
      for (const DType right : {DType::kUint8, DType::kInt8}) {
        for (const bool has_zeros : {true, false}) {
          Net net;
          Operator& op = net.add("MatMulInteger", {"a", "b", "za", "zb"}, {"y"});
          op.domain = "onnx";
          op.version = 10;
          if (!has_zeros) op.inputs.resize(2);
          net.initializers = {{"b", random_bytes(b, right, 1)}, {"zb", random_bytes(b_zero, right, 2)}};
          const TensorMap inputs{{"a", random_bytes(a, left, 3)}, {"za", random_bytes(a_zero, left, 4)}};
          EXPECT_EQ(compiled(net, inputs, {"y"}), interpreted(net, inputs, {"y"})) << to_string(a) << to_string(b);
          EXPECT_TRUE(runs_kernel(net, inputs, {"y"}, "IntegerProduct")) << to_string(a) << to_string(b);
        }
      }
    }
  }
}

}  // namespace
}  // namespace backflow::test
