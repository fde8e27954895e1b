// What a file must be like for other runtimes. Each net here also goes to ONNX Runtime, in .ci/exports_run.py.
#include <backflow/model.h>

#include "runtime/file.h"
#include "tests/export/round_trip.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

int64_t opset_of(const Net& net) { return net.operators.back().version; }

Net one_primitive(const char* type, Names inputs, Arguments arguments = {}) {
  Net net;
  add_primitive(net, type, std::move(inputs), {"y"}, std::move(arguments));
  return net;
}

TEST(Runtimes, NoTransposeMovesNothing) {
  Net net;
  add_onnx(net, "MatMul", {"x", "w"}, {"scores"});
  add_onnx(net, "SoftmaxCrossEntropyLoss", {"scores", "labels"}, {"loss"});
  Names fetch{"loss"};
  const Net training = with_gradients(net, {.losses = {"loss"}, .wrt = {"w"}}, 1, fetch);
  const TensorMap feed{{"x", random_tensor({3, 2}, 1)}, {"w", random_tensor({2, 3}, 2)}, {"labels", ints({2, 0, 0})}};
  EXPECT_EQ(count_of(exported(training, {feed, {}, fetch}), "Transpose"), 0);
  EXPECT_TRUE(survives_export(training, fetch, {feed}));

  Net twice = one_primitive("Transpose", {"x"}, {{"axes", {1, 2, 0}}});
  add_primitive(twice, "Transpose", {"y"}, {"back"}, {{"axes", {2, 0, 1}}});
  add_primitive(twice, "Transpose", {"y"}, {"on"}, {{"axes", {1, 0, 2}}});
  const TensorMap cube{{"x", random_tensor({2, 3, 4}, 1)}};
  EXPECT_EQ(count_of(exported(twice, {cube, {}, {"back", "on"}}), "Transpose"), 1);
  EXPECT_TRUE(survives_export(twice, {"back", "on"}, {cube}));
}

// The logarithms turn an error in the last digits of a small number into one that a tolerance sees.
TEST(Runtimes, LowerTailsKeepTheirDigits) {
  for (const char* type : {"Sigmoid", "Softplus"}) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      Net net = one_primitive(type, {"x"});
      add_primitive(net, "Log", {"y"}, {"log"});
      Names fetch{"log"};
      const Net training = with_gradients(net, {.losses = {"log"}, .wrt = {"x"}}, 1, fetch);
      EXPECT_TRUE(
          survives_export(training, fetch, {{{"x", floats({7}, {-60, -35, -17, -9, 0, 25, 200}).cast(dtype)}}}));
    }
  }
}

TEST(Runtimes, ASigmoidIsSpeltOutAndReadBackAsOne) {
  const Scratch scratch;
  export_onnx(one_primitive("Sigmoid", {"x"}), scratch.path("net.onnx"), {{{"x", floats({1, 1}, {0})}}});
  EXPECT_EQ(read_file(scratch.path("net.onnx")).find("Sigmoid"), std::string::npos);
  const Net judged = with_criterion(load_net(scratch.path("net.onnx")), Criterion::kBinaryCrossEntropy, "t");
  const TensorMap feed{{"x", floats({1, 1}, {-200})}, {"t", floats({1, 1}, {1})}};
  EXPECT_FLOAT_EQ(interpreted(judged, feed, {"loss"}).at("loss").item<float>(), 200);
}

TEST(Runtimes, APoolSeesTheZerosOfAPad) {
  for (const char* type : {"MaxPool", "AveragePool"}) {
    Net net;
    add_primitive(net, "Constant", {}, {"pads"}, {{"value", ints({0, 0, 2, 0, 0, 1})}});
    add_onnx(net, "Pad", {"x", "pads"}, {"padded"});
    add_onnx(net, type, {"padded"}, {"y"}, {{"kernel_shape", {2}}, {"pads", {1, 1}}});
    EXPECT_TRUE(survives_export(net, {"y"}, {{{"x", random_tensor({1, 2, 4}, 1, -2, -1)}}}));
  }
}

TEST(Runtimes, APoolThatRoundsUpDropsAWindowOfPadding) {
  for (const char* type : {"MaxPool", "AveragePool"}) {
    for (const int64_t stride : {2, 3, 4}) {
      const Net net =
          one_primitive(type, {"x"}, {{"kernel", {3}}, {"strides", {stride}}, {"pads", {1, 1}}, {"rounding", "up"}});
      std::vector<TensorMap> feeds;
      for (int64_t length = 1; length < 7; ++length) feeds.push_back({{"x", random_tensor({1, 1, length}, 1, -2, -1)}});
      EXPECT_TRUE(survives_export(net, {"y"}, feeds));
    }
  }
}

TEST(Runtimes, ResizeTakesSizesOfALengthThatOnlyTheRunKnows) {
  Net net;
  net.initializers = {{"first", ints({0})}, {"last", ints({2})}, {"length", ints({7})}};
  add_onnx(net, "Shape", {"x"}, {"shape"});
  add_onnx(net, "Slice", {"shape", "first", "last"}, {"kept"});
  add_onnx(net, "Concat", {"kept", "length"}, {"sizes"}, {{"axis", 0}});
  add_primitive(net, "Resize", {"x", "sizes"}, {"y"}, {{"mode", "linear"}});
  EXPECT_TRUE(
      survives_export(net, {"y"}, {{{"x", random_tensor({1, 2, 3}, 1)}}, {{"x", random_tensor({2, 1, 4}, 1)}}}));
}

TEST(Runtimes, ResizeAlignsTheCornersOfALengthThatIsNotWhole) {
  const Net net = one_primitive("Resize", {"x", "scales"},
                                {{"mode", "linear"}, {"coordinate_transformation_mode", "align_corners"}});
  Names fetch{"y"};
  const Net training = with_gradients(net, {.losses = {"y"}, .wrt = {"x"}}, 1, fetch);
  std::vector<TensorMap> feeds;
  for (const float scale : {0.6F, 1.3F, 1.5F, 2.0F}) {
    feeds.push_back({{"x", random_tensor({1, 2, 3, 5}, 1)}, {"scales", floats({4}, {1, 1, scale, scale})}});
  }
  EXPECT_TRUE(survives_export(training, fetch, feeds));
}

TEST(Runtimes, WideIntegersKeepTheirOrder) {
  constexpr int64_t kBit31 = int64_t{1} << 31;
  for (const DType dtype : {DType::kInt64, DType::kUint32}) {
    Net net = one_primitive("Max", {"a", "b"});
    add_primitive(net, "Min", {"a", "b"}, {"least"});
    Names fetch{"y", "least"};
    for (const char* type : {"Relu", "Sign", "ReduceMax", "ReduceMin"})
      add_primitive(net, type, {"a"}, {fetch.emplace_back(type)});
    const Tensor a = ints({kBit31 + 5, 3, 2 * kBit31 - 1, 7, 9, kBit31, 1, 4}).cast(dtype);
    EXPECT_TRUE(survives_export(net, fetch, {{{"a", a}, {"b", Tensor::full(dtype, {8}, 6)}}}));
  }
}

TEST(Opsets, TheLowestThatServesIsTheDefault) {
  const TensorMap feed{{"x", random_tensor({2, 3}, 1)}, {"i", ints({1, 1})}, {"shape", ints({2, 3})}};
  EXPECT_EQ(opset_of(exported(one_primitive("ReduceMax", {"x"}), {feed})), 13);
  EXPECT_EQ(opset_of(exported(one_primitive("Reshape", {"x", "shape"}), {feed})), 14);
  EXPECT_EQ(opset_of(exported(one_primitive("ScatterAdd", {"x", "i", "shape"}), {feed})), 16);
  EXPECT_EQ(opset_of(exported(one_primitive("BitwiseOr", {"i", "i"}), {feed})), 18);
}

TEST(Opsets, EachThatIsAskedForGivesTheSameNumbers) {
  Net net;
  add_primitive(net, "Constant", {}, {"axes"}, {{"value", ints({1})}});
  add_primitive(net, "ReduceMax", {"x", "axes"}, {"y"});
  const TensorMap feed{{"x", floats({2, 2}, {1, 5, 4, 2})}};
  for (int opset = 13; opset <= 21; ++opset) {
    const Net back = exported(net, {.examples = feed, .opset = opset});
    EXPECT_EQ(opset_of(back), opset);
    EXPECT_EQ(interpreted(back, feed, {"y"}).at("y"), floats({2}, {5, 4}));
  }
  EXPECT_TRUE(fails_with([&] { exported(net, {.examples = feed, .opset = 12}); }, {"from 13 to 21, not 12"}));
  const ExportOptions too_low{.examples = {{"i", ints({1})}}, .opset = 17};
  EXPECT_TRUE(fails_with([&] { exported(one_primitive("BitwiseOr", {"i", "i"}), too_low); },
                         {R"(BitwiseOr "y": it needs opset 18, not 17)"}));
}

// The file declares the type of each of its inputs, and of nothing else but outputs.
TEST(Frozen, OnlyAParameterWithAnExampleIsAnInput) {
  Net net = one_primitive("Mul", {"x", "w"});
  add_primitive(net, "Add", {"y", "b"}, {"y"});
  const TensorMap parameters{{"w", floats({2}, {2, 3})}, {"b", floats({2}, {10, 20})}};
  const TensorMap feed{{"x", floats({2}, {1, 2})}};
  const Net open = exported(net, {.examples = feed, .parameters = parameters});
  EXPECT_TRUE(open.types.contains("w") && open.types.contains("b"));

  TensorMap examples = feed;
  examples["b"] = parameters.at("b");
  const Net frozen = exported(net, {.examples = examples, .parameters = parameters, .frozen = true});
  EXPECT_FALSE(frozen.types.contains("w"));
  EXPECT_TRUE(frozen.types.contains("b"));
  EXPECT_EQ(frozen.initializers, parameters);
  EXPECT_EQ(interpreted(frozen, feed, {"y"}).at("y"), floats({2}, {12, 26}));
}

}  // namespace
}  // namespace backflow::test
