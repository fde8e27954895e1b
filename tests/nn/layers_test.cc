// Caffe2's convolutions, pools, normalisations, image operators and recurrent cells.
#include <cmath>

#include "tests/nn/layer.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

const Argument kChannelsLast{"order", "NHWC"};

Argument along_one_axis(const char* name, int64_t value) { return {name, std::vector{value}}; }
Tensor line(const std::vector<float>& values) { return floats({1, 1, std::ssize(values)}, values); }
Tensor row(const std::vector<float>& values) { return floats({1, 1, 1, std::ssize(values)}, values); }

TEST(Layers, WindowsGiveWhatArithmeticGives) {
  const Tensor image = counting({1, 1, 3, 3});
  const Argument two = along_one_axis("kernels", 2);
  const Argument by_two = along_one_axis("strides", 2);
  expect_outputs({
      {{"Conv", {image, counting({1, 1, 2, 2}), list({100})}, {{"kernel", 2}}},
       {floats({1, 1, 2, 2}, {137, 147, 167, 177})}},
      {{"Conv", {image, counting({1, 1, 2, 2})}, {{"kernel", 2}, {"dilation", 2}}}, {row({64})}},
      {{"Conv", {row({1, 2}), row({1, 10})}, {{"pad_t", 0}, {"pad_l", 1}, {"pad_b", 0}, {"pad_r", 0}}},
       {row({10, 21})}},
      {{"Conv1D", {counting({1, 2, 2}), floats({2, 1, 1}, {1, 10})}, {{"group", 2}}},
       {floats({1, 2, 2}, {1, 2, 30, 40})}},
      {{"Conv", {line({1, 2, 3}), line({1, 10})}, {two, {"legacy_pad", 2}}}, {line({21, 32, 3})}},
      // SAME centres the windows, even when that takes a negative pad.
      {{"Conv", {counting({1, 1, 8}), line({1})}, {along_one_axis("strides", 4), {"legacy_pad", 2}}}, {line({2, 6})}},
      {{"Conv", {counting({1, 1, 2, 2}), row({1, 10})}, {{"kernel", 1}, kChannelsLast}},
       {floats({1, 1, 2, 1}, {21, 43})}},
      {{"Conv3D", {counting({1, 1, 2, 2, 2}), counting({1, 1, 2, 2, 2})}}, {floats({1, 1, 1, 1, 1}, {204})}},
      {{"ConvTranspose", {row({1, 2}), row({1, 10, 100}), list({0.5})}, {{"strides", {1, 2}}, {"adjs", {0, 1}}}},
       {row({1.5, 10.5, 102.5, 20.5, 200.5, 0.5})}},
      {{"MaxPool", {image}, {{"kernel", 2}}}, {floats({1, 1, 2, 2}, {5, 6, 8, 9})}},
      {{"MaxPool", {line({-3, -2, NAN, 1})}, {two, {"pads", {1, 0}}}}, {line({-3, -2, NAN, NAN})}},
      {{"MaxPool1D", {counting({1, 1, 5})}, {two, by_two}}, {line({2, 4})}},
      {{"MaxPool1D", {counting({1, 1, 5})}, {two, by_two, {"legacy_pad", 3}}}, {line({2, 4, 5})}},
      {{"MaxPool", {counting({1, 2, 2, 2})}, {{"global_pooling", 1}, kChannelsLast}}, {row({7, 8})}},
      {{"AveragePool", {image}, {{"global_pooling", 1}, {"kernel", 0}}}, {row({5})}},
      {{"AveragePool", {line({2, 4})}, {two, {"pads", {1, 1}}}}, {line({2, 3, 4})}},
      {{"AveragePool", {line({2, 4})}, {two, {"pads", {1, 1}}, {"count_include_pad", 1}}}, {line({1, 3, 2})}},
      {{"AveragePool", {line({2, 4, 6})}, {two, by_two, {"legacy_pad", 3}, {"count_include_pad", 1}}}, {line({3, 3})}},
  });
}

TEST(Layers, NormalisationsGiveWhatArithmeticGives) {
  const Tensor pair = floats({2, 1, 1}, {1, 7});  // The mean is 4 and the variance 9.
  const Argument epsilon{"epsilon", 16.0};
  const Tensor none = Tensor::zeros(DType::kFloat32, {0, 1, 2});
  expect_outputs({
      {{"SpatialBN", {pair, list({10}), list({1}), list({2}), list({9})}, {epsilon, {"is_test", 1}}},
       {floats({2, 1, 1}, {-1, 11})}},
      {{"SpatialBN",
        {pair, list({10}), list({1}), list({8}), list({2})},
        {epsilon, {"is_test", 0}, {"momentum", 0.75}}},
       {floats({2, 1, 1}, {-5, 7}), list({7}), list({6}), list({4}), list({0.2F})}},
      {{"SpatialBN", {none, list({10}), list({1}), list({8}), list({2})}, {{"is_test", 0}}},
       {none, list({8}), list({2}), list({0}), list({0})}},
      {{"InstanceNorm", {line({1, 7}), list({10}), list({1})}, {epsilon}},
       {line({-5, 7}), floats({1, 1}, {4}), floats({1, 1}, {0.2F})}},
      {{"GroupNorm",
        {line({1, 7, 2, 2}), list({5, 10, 1, 1}), list({0, 0, 1, 2})},
        {epsilon, {"group", 2}, kChannelsLast}},
       {line({-3, 6, 1, 2}), floats({1, 2}, {4, 2}), floats({1, 2}, {0.2F, 0.25})}},
      {{"LayerNorm", {line({1, 7}), list({5, 10}), list({0, 1})}, {epsilon, {"axis", -1}, {"elementwise_affine", 1}}},
       {line({-3, 7}), line({4}), line({5})}},
      {{"LRN", {row({1, 2, 3})}, {{"size", 3}, {"alpha", 3.0}, {"beta", 1.0}, {"bias", 2.0}, kChannelsLast}},
       {row({1.0F / 7, 2.0F / 16, 3.0F / 15}), row({7, 16, 15})}},
      {{"AffineChannel", {counting({1, 2, 2}), list({1, 10}), list({0, 1})}}, {floats({1, 2, 2}, {1, 2, 31, 41})}},
  });
}

TEST(Layers, SmallerOnesGiveWhatArithmeticGives) {
  const Argument sides{"pads", {0, 2, 0, 1}};
  const float third = std::log(0.5F);  // Its sigmoid is 1/3, and its tanh -0.6.
  const Tensor states = floats({1, 2, 1}, {6, 9});
  const Tensor gates = floats({1, 2, 4}, {0, third - 1, 0, third, 1, 1, 1, 1});
  expect_outputs({
      {{"PRelu", {floats({1, 2, 2}, {-1, 1, -1, 2}), list({2, 3})}}, {floats({1, 2, 2}, {-2, 1, -3, 2})}},
      {{"ChannelShuffle", {counting({1, 6, 1})}, {{"group", 2}}}, {floats({1, 6, 1}, {1, 4, 2, 5, 3, 6})}},
      {{"PadImage", {row({1, 2, 3})}, {sides, {"value", 9.0}}}, {row({9, 9, 1, 2, 3, 9})}},
      {{"PadImage", {row({1, 2, 3})}, {sides, {"mode", "edge"}}}, {row({1, 1, 1, 2, 3, 3})}},
      {{"PadImage", {row({1, 2, 3})}, {sides, {"mode", "reflect"}}}, {row({3, 2, 1, 2, 3, 2})}},
      {{"ResizeNearest", {row({1, 2, 3})}, {{"width_scale", 1.5}}}, {row({1, 1, 2, 3})}},
      {{"ResizeNearest", {row({1, 2}), list({2, 0.5})}}, {floats({1, 1, 2, 1}, {1, 1})}},
      {{"NCHW2NHWC", {counting({1, 2, 3})}}, {floats({1, 3, 2}, {1, 4, 2, 5, 3, 6})}},
      {{"NHWC2NCHW", {counting({1, 1, 3, 2})}}, {floats({1, 2, 1, 3}, {1, 3, 5, 2, 4, 6})}},
      {{"Dropout", {list({1, 2})}, {{"is_test", 1}}}, {list({1, 2}), Tensor::from<bool>({2}, {true, true})}},
      {{"LSTMUnit", {counting({1, 2, 1}), states, gates, int32s({2, 1}), int32s({1})}, {{"forget_bias", 1.0}}},
       {floats({1, 2, 1}, {std::tanh(1.7F) / 2, 2}), floats({1, 2, 1}, {1.7F, 9})}},
      {{"GRUUnit",
        {states, floats({1, 2, 3}, {5, third, third, 1, 1, 1}), int32s({2, 1}), int32s({1})},
        {{"drop_states", 1}}},
       {floats({1, 2, 1}, {1.6F, 0})}},
  });
}

TEST(Layers, DifferentiateToThirdOrder) {
  const auto image = [] { return any({2, 4, 3, 4}); };  // 4 channels in either order.
  struct Case {
    Layer layer;
    size_t outputs = 1;
  };
  for (const char* order : {"NCHW", "NHWC"}) {
    const Shape weight = order == std::string("NCHW") ? Shape{4, 2, 2, 3} : Shape{4, 2, 3, 2};
    const Argument groups{"group", 2};
    for (auto [layer, outputs] : std::vector<Case>{
             {{"Conv", {image(), random_tensor(weight, 1, -0.3, 0.3), any({4})}, {groups, {"pad", 1}, {"stride", 2}}}},
             {{"ConvTranspose",
               {image(), random_tensor(weight, 2, -0.3, 0.3), any({4})},
               {groups, {"pad", 1}, {"stride", 2}, {"adj", 1}}}},
             {{"MaxPool", {image()}, {{"kernel", 2}, {"pad", 1}}}},
             {{"AveragePool", {image()}, {{"kernel", 2}, {"stride", 2}, {"legacy_pad", 3}}}},
             {{"SpatialBN", {image(), any({4}), any({4}), any({4}), positive({4})}, {{"is_test", 1}}}},
             {{"SpatialBN", {image(), any({4}), any({4}), any({4}), positive({4})}, {{"is_test", 0}}}, 5},
             {{"InstanceNorm", {image(), any({4}), any({4})}}, 3},
             {{"GroupNorm", {image(), any({4}), any({4})}, {groups}}, 3},
             {{"LayerNorm", {any({3, 5}), any({5}), any({5})}, {{"elementwise_affine", 1}}}, 3},
             {{"LRN", {image()}, {{"size", 3}, {"alpha", 0.5}, {"beta", 0.75}}}, 2},
             {{"PRelu", {image(), any({1})}}},
             {{"ChannelShuffle", {image()}, {groups}}},
             {{"PadImage", {image()}, {{"pad", 1}}}},
             {{"ResizeNearest", {image()}, {{"width_scale", 1.5}}}},
             {{"Dropout", {image()}, {{"is_test", 0}}}},
             {{"LSTMUnit", {any({1, 2, 2}), any({1, 2, 2}), any({1, 2, 8}), int32s({2, 1}), int32s({1})}}, 2},
             {{"GRUUnit", {any({1, 2, 2}), any({1, 2, 6}), int32s({1})}, {{"sequence_lengths", 0}}}},
         }) {
      SCOPED_TRACE(layer.type + " in " + order);
      layer.arguments.emplace_back("order", order);
      Net net = layer.net(outputs);
      GradientOptions options;
      for (const std::string& name : std::vector(net.operators[0].outputs)) {
        net.add("Sin", {name}, {name});
        options.losses.emplace_back(name);
      }
      for (const auto& [name, tensor] : layer.fed()) {
        if (is_float(tensor.dtype())) options.wrt.push_back(name);
      }
      EXPECT_TRUE(gradients_hold(net, layer.fed(), options));
    }
  }
}

TEST(Layers, TheFirstOfEqualMaximaGetsTheGradient) {
  const Layer pool{"MaxPool", {floats({1, 1, 2, 3}, {0, 5, 5, 5, 5, NAN})}, {{"kernel", 2}}};
  const auto [net, gradients] = differentiate(pool.net(1), {{"y0"}, {"a"}});
  const std::string& name = gradients[0].name;
  EXPECT_EQ(interpreted(net, pool.fed(), {name})[name], floats({1, 1, 2, 3}, {0, 1, 0, 0, 0, 1}));
  EXPECT_TRUE(plan_agrees(net, pool.fed(), {name}));
}

TEST(Layers, DropoutDropsItsShareAndDrawsAgain) {
  constexpr int64_t kCount = 10001;
  const Layer dropout{"Dropout", {Tensor::full(DType::kFloat32, {kCount}, 3)}, {{"is_test", 0}, {"ratio", 0.25}}};
  const Program program = compile(dropout.net(2), {.fetch = {"y0", "y1"}});
  Workspace workspace;
  workspace.set(dropout.fed());
  program.run(workspace);
  const Tensor first = workspace.tensor("y0");
  const std::vector<float> kept = workspace.tensor("y1").to_vector<float>();
  for (int64_t i = 0; i < kCount; ++i) ASSERT_FLOAT_EQ(first.data<float>()[i], 4 * kept[i]);
  EXPECT_NEAR(std::accumulate(kept.begin(), kept.end(), 0.0) / kCount, 0.75, 0.02);  // 4.6 standard deviations.
  program.run(workspace);
  EXPECT_NE(workspace.tensor("y0"), first);
}

TEST(Layers, RefuseWhatDoesNotFit) {
  const Tensor image = any({1, 4, 3, 3});
  const Tensor weight = any({2, 4, 2, 2});
  const Tensor four = any({4});
  for (const auto& [layer, words] : std::vector<std::pair<Layer, std::string_view>>{
           {{"Conv", {image, weight}, {{"kernel", 3}}}, "the kernel size is 3"},
           {{"Conv", {image, weight}, {{"group", 2}}}, "4 channels"},
           {{"Conv", {image, weight, four}}, "the bias"},
           {{"Conv", {image, any({2, 4, 2})}}, "rank 4"},
           {{"Conv", {image, any({2, 4, 4, 4})}}, "does not fit"},
           {{"Conv", {image, weight}, {{"stride", 0}}}, "stride"},
           {{"Conv", {image, weight}, {{"pad_t", 1}}}, "all 4"},
           {{"Conv", {image, weight}, {{"stride", 1}, {"strides", {2, 2}}}}, "two ways"},
           {{"Conv", {image, weight}, {{"pad", 1}, {"legacy_pad", 2}}}, "takes no pads"},
           {{"Conv", {image, weight}, {{"order", "CHWN"}}}, "CHWN"},
           {{"ConvTranspose", {image, weight}}, "4 channels"},
           {{"ConvTranspose", {image, any({4, 1, 1, 1})}, {{"pad", 2}}}, "larger than the result"},
           {{"ConvTranspose", {image, any({4, 1, 1, 1})}, {{"adj", 1}}}, "smaller than the stride"},
           {{"MaxPool", {image}, {{"kernel", 1}, {"stride", 3}, {"legacy_pad", 3}}}, "outside the input"},
           {{"MaxPool", {image}}, "kernel size"},
           {{"MaxPool", {image}, {{"kernel", 2}, {"pad", 2}}}, "smaller than the kernel"},
           {{"MaxPool", {image}, {along_one_axis("kernels", 2)}}, "needs 2 numbers"},
           {{"AveragePool", {four}, {{"global_pooling", 1}}}, "spatial axes"},
           {{"Dropout", {image}}, "is_test"},
           {{"Dropout", {image}, {{"is_test", 0}, {"ratio", 1.0}}}, "ratio"},
           {{"SpatialBN", {image, four, four, four, four}, {{"is_test", 0}}}, "five outputs"},
           {{"AffineChannel", {image, any({1}), four}}, "each of 4 channels"},
           {{"GroupNorm", {image, four, four}, {{"group", 3}}}, "cannot be reshaped"},
           {{"LayerNorm", {image, four, four}}, "elementwise_affine"},
           {{"LRN", {image}, {{"size", 2}}}, "odd"},
           {{"PadImage", {image}, {{"pad", 3}, {"mode", "reflect"}}}, "out of range"},
           {{"GRUUnit", {any({1, 2, 2}), any({1, 2, 3}), int32s({1, 1}), int32s({0})}}, "the gates"},
       }) {
    const Layer& bad = layer;
    EXPECT_TRUE(fails_with([&] { interpreted(bad.net(1), bad.fed(), {}); }, {layer.type, words}));
  }
}

}  // namespace
}  // namespace backflow::test
