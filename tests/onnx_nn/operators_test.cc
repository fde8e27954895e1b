// ONNX's neural-network operators: values that arithmetic gives, derivatives to third order, and refusals.
#include <cmath>

#include "ops/registry.h"
#include "tests/nn/layer.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

/// An input that is left out.
Tensor none() { return Tensor::zeros(DType::kUint16, {0}); }
Tensor one(float value) { return Tensor::scalar(value); }
Tensor line(const std::vector<float>& values) { return floats({1, 1, std::ssize(values)}, values); }
Tensor row(const std::vector<float>& values) { return floats({1, std::ssize(values)}, values); }
Tensor image_row(const std::vector<float>& values) { return floats({1, 1, 1, std::ssize(values)}, values); }
Tensor column(const std::vector<float>& values) { return floats({1, 1, std::ssize(values), 1}, values); }
Tensor bytes(const Tensor& values) { return values.cast(DType::kUint8); }
Tensor bools(const Tensor& values) { return values.cast(DType::kBool); }

struct Call {
  Net net(size_t output_count) const {
    Net result = Layer{type, inputs, arguments}.net(output_count);
    Operator& op = result.operators[0];
    op.domain = kOnnxDomain;
    op.version = opset;
    std::vector<int64_t> omitted;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] != none()) continue;
      omitted.push_back(static_cast<int64_t>(i));
      std::erase(op.inputs, Layer::input_name(i));
    }
    if (!omitted.empty()) op.arguments.emplace_back(std::string(kOmittedInputs), omitted);
    return result;
  }
  TensorMap fed() const { return Layer{type, inputs}.fed(); }

  std::string type;
  std::vector<Tensor> inputs;
  Arguments arguments;
  int64_t opset = 24;
};

class Values : public testing::Test {
 protected:
  static void gives(const Call& call, const std::vector<Tensor>& expected) {
    SCOPED_TRACE(call.type + " giving " + to_string(expected[0]));
    const Net net = call.net(expected.size());
    const std::vector<std::string>& names = net.operators[0].outputs;
    TensorMap results = interpreted(net, call.fed(), names);
    for (size_t i = 0; i < names.size(); ++i) EXPECT_TRUE(is_close(results[names[i]], expected[i])) << names[i];
    EXPECT_TRUE(plan_agrees(net, call.fed(), names));
  }

  const Argument two_{"kernel_shape", {2}};
  const Argument by_two_{"strides", {2}};
};

TEST_F(Values, Convolutions) {
  const Tensor x = line({1, 2, 3});
  const Tensor w = line({1, 10});
  gives({"Conv", {x, w, list({100})}, {{"auto_pad", "SAME_LOWER"}}}, {line({110, 121, 132})});
  gives({"Conv", {x, w}, {{"auto_pad", "SAME_UPPER"}, {"pads", {0, 0}}}}, {line({21, 32, 3})});
  gives({"ConvTranspose", {x, w, list({100})}, {by_two_, {"pads", {1, 0}}, {"output_padding", {1}}}},
        {line({110, 102, 120, 103, 130, 100})});
  gives({"ConvTranspose", {x, w}, {{"auto_pad", "SAME_UPPER"}}}, {line({1, 12, 23})});
  gives({"ConvTranspose", {x, w}, {{"output_shape", {3}}}}, {line({12, 23, 30})});
  gives({"ConvTranspose", {x, w}, {{"output_shape", {5}}}}, {line({1, 12, 23, 30, 0})});
  gives({"CausalConvWithState", {x, w, none(), line({7})}}, {line({17, 21, 32}), line({3})});
  gives({"ConvInteger", {bytes(x), bytes(w), bytes(one(2)), bytes(one(3))}, {{"pads", {1, 0}}}},
        {line({-7, 2, 7}).cast(DType::kInt32)});
  const Tensor zero = bytes(one(0));
  gives({"QLinearConv", {bytes(x), one(1), zero, bytes(w), one(1), zero, one(2), bytes(one(241))}},
        {bytes(line({251, 255}))});  // 10.5 rounds to the even 10.
  gives({"DeformConv", {x, w, floats({1, 2, 2}, {0.5, 0, 0, 0.5}), none(), floats({1, 2, 2}, {1, 1, 1, 2})}},
        {line({21.5, 32})});
  gives({"Col2Im", {counting({1, 2, 3}), ints({3}), ints({2})}, {{"pads", {1, 0}}}}, {line({6, 8, 6})});
}

TEST_F(Values, Pools) {
  const Tensor x = line({3, -4, 12});
  const Argument up{"ceil_mode", 1};
  gives({"MaxPool", {x}, {two_, by_two_, up}}, {line({3, 12}), line({0, 2}).cast(DType::kInt64)});
  gives({"MaxPool", {floats({1, 2, 2, 2}, {0, 9, 0, 0, 0, 0, 8, 0})}, {{"kernel_shape", {2, 2}}, {"storage_order", 1}}},
        {floats({1, 2, 1, 1}, {9, 8}), ints({2, 5}).reshaped({1, 2, 1, 1})});
  gives({"AveragePool", {x}, {two_, {"pads", {1, 0}}}}, {line({3, -0.5, 4})});
  gives({"AveragePool", {x}, {two_, {"pads", {1, 0}}, {"count_include_pad", 1}}}, {line({1.5, -0.5, 4})});
  gives({"LpPool", {x}, {two_, by_two_, up}}, {line({5, 12})});
  gives({"GlobalLpPool", {x}, {{"p", 1}}}, {line({19})});
  gives({"GlobalMaxPool", {x}}, {line({12})});
  gives({"GlobalAveragePool", {counting({1, 2, 1, 1, 1, 3})}}, {floats({1, 2, 1, 1, 1, 1}, {2, 5})});
  gives({"MaxUnpool", {x, ints({1, 1, 3}).reshaped({1, 1, 3}), ints({1, 1, 5})}, {two_}}, {line({0, -4, 0, 12, 0})});
}

TEST_F(Values, Normalisations) {
  const Tensor x = line({1, 7});  // The mean is 4, the variance 9, and the mean square 25.
  const Argument epsilon{"epsilon", 16.0};
  const std::vector<Tensor> batch{x, list({10}), list({1}), list({2}), list({84})};
  gives({"BatchNormalization", batch, {epsilon}}, {line({0, 6})});
  gives({"BatchNormalization", batch, {epsilon, {"training_mode", 1}, {"momentum", 0.75}}},
        {line({-5, 7}), list({2.5}), list({65.25})});
  gives({"BatchNormalization", batch, {epsilon, {"momentum", 0.0}}, 9}, {line({-5, 7}), list({4}), list({9})});
  gives({"BatchNormalization", {x, row({5, 10}), row({0, 1}), row({0, 1}), row({9, 9})}, {epsilon, {"spatial", 0}}, 7},
        {line({1, 13})});
  gives({"InstanceNormalization", {x, list({10}), list({1})}, {epsilon}}, {line({-5, 7})});
  gives({"GroupNormalization", {row({1, 7}), list({10}), list({1})}, {epsilon, {"num_groups", 1}}, 18}, {row({-5, 7})});
  gives({"GroupNormalization", {row({1, 7}), list({10, 5}), list({1, 0})}, {epsilon, {"num_groups", 1}}},
        {row({-5, 3})});
  gives({"LayerNormalization", {x, list({10, 5}), list({1, 0})}, {epsilon}}, {line({-5, 3}), line({4}), line({0.2})});
  gives({"RMSNormalization", {x, list({6, 12})}, {{"epsilon", 11.0}}}, {line({1, 14})});
  gives({"LpNormalization", {floats({2, 2}, {3, -1, 0, 0})}, {{"p", 1}}}, {floats({2, 2}, {0.75, -0.25, 0, 0})});
  gives({"MeanVarianceNormalization", {x}, {{"axes", {2}}}}, {line({-1, 1})});
  gives({"LRN", {row({1, 2})}, {{"size", 2}, {"alpha", 2.0}, {"beta", 1.0}, {"bias", 0.0}}}, {row({0.2, 0.5})});
}

TEST_F(Values, SoftmaxFlattensOnlyBeforeOpset13) {
  const Tensor x = Tensor::zeros(DType::kFloat32, {1, 2, 4});
  const auto all = [&](double value) { return Tensor::full(x.dtype(), x.shape(), value); };
  gives({"Softmax", {x}, {}, 12}, {all(0.125)});
  gives({"Softmax", {x}, {}, 13}, {all(0.25)});
  gives({"LogSoftmax", {x}, {{"axis", 1}}, 12}, {all(-std::log(8))});
  gives({"LogSoftmax", {x}, {{"axis", 1}}, 13}, {all(-std::log(2))});
}

TEST_F(Values, Losses) {
  const Tensor x = counting({3, 2});
  const Argument ignore{"ignore_index", -100};
  gives({"NegativeLogLikelihoodLoss", {x, ints({1, -100, 0}), list({1, 3})}, {ignore}}, {one(-11.0F / 4)});
  gives({"NegativeLogLikelihoodLoss", {x, int32s({1, -100, 0})}, {ignore, {"reduction", "none"}}}, {list({-2, 0, -5})});
  const float three = std::log(3.0F);
  const float four = std::log(4.0F);
  gives({"SoftmaxCrossEntropyLoss", {floats({1, 2, 2}, {0, three, three, 0}), ints({0, 0}).reshaped({1, 2})}},
        {one(four - three / 2), floats({1, 2, 2}, {-four, three - four, three - four, -four})});
}

TEST_F(Values, DropoutDrawsOnlyInTraining) {
  const Tensor x = list({1, 2});
  gives({"Dropout", {x}, {{"ratio", 0.5}}, 7}, {x, list({1, 1})});
  gives({"Dropout", {x, one(0.5), Tensor::scalar(false)}}, {x, bools(x)});
  Workspace workspace;
  const Call inference{"Dropout", {x, one(0.5)}};
  workspace.set(inference.fed());
  run(inference.net(1), workspace);
  EXPECT_THROW(workspace.tensor(kRandomState), Error);

  const Call training{"Dropout", {Tensor::full(DType::kFloat32, {4000}, 3), one(0.25), Tensor::scalar(true)}};
  const std::vector<float> y = compiled(training.net(1), training.fed(), {"y0"})["y0"].to_vector<float>();
  EXPECT_NEAR(std::ranges::count(y, 0), 1000, 120);
  EXPECT_EQ(std::ranges::count(y, 0) + std::ranges::count(y, 4), 4000);
}

// With queries of 0, the result is the mean of the values that a query may see.
TEST_F(Values, Attention) {
  const Tensor q = column({0, 0});
  const Tensor v = column({2, 4, 12});
  gives({"Attention", {q, v, v}, {{"is_causal", 1}}}, {column({2, 3})});
  gives({"Attention", {q, q, column({4, 12}), none(), column({5}), column({2})}, {{"is_causal", 1}}},
        {column({3, 6}), column({5, 0, 0}), v});
  gives({"Attention", {q, v, v, bools(floats({2, 3}, {1, 0, 1, 0, 1, 1}))}}, {column({7, 8})});
  gives({"Attention", {q, v, v, bools(floats({2, 3}, {0, 0, 0, 0, 1, 1}))}}, {column({0, 8})});
  gives({"Attention", {q, v, v, row({0, std::log(3.0F)})}}, {column({3.5, 3.5})});
  gives({"Attention", {q, v, v, none(), none(), none(), ints({2})}}, {column({3, 3})});
  gives({"Attention", {line({0, 0, 0, 0}), line({1, 1}), line({5, 7})}, {{"q_num_heads", 4}, {"kv_num_heads", 2}}},
        {line({5, 5, 7, 7})});
  const Tensor ones = image_row({1, 1, 1, 1});
  gives({"Attention", {ones, ones, ones, row({10})}, {{"softcap", 2.0}, {"qk_matmul_output_mode", 2}}},
        {ones, ones, ones, image_row({2 * std::tanh(1.0F) + 10})});
}

TEST_F(Values, RotaryEmbeddingTurnsPairs) {
  const Tensor x = image_row({1, 2, 3, 4});
  gives({"RotaryEmbedding", {x, line({0, 1}), line({1, 0})}}, {image_row({-3, 2, 1, 4})});
  gives({"RotaryEmbedding", {x, line({0, 1}), line({1, 0})}, {{"interleaved", 1}}}, {image_row({-2, 1, 3, 4})});
  gives({"RotaryEmbedding",
         {counting({1, 1, 6}), floats({2, 1}, {1, 0}), floats({2, 1}, {0, 1}), ints({1}).reshaped({1, 1})},
         {{"num_heads", 2}, {"rotary_embedding_dim", 2}}},
        {line({-2, 1, 3, -5, 4, 6})});
}

TEST_F(Values, Resize) {
  const Tensor x = list({0, 8, 16, 32});
  const Argument linear{"mode", "linear"};
  const auto mapping = [](const char* name) { return Argument("coordinate_transformation_mode", name); };
  gives({"Resize", {x, none(), list({0.5})}}, {list({0, 16})});
  gives({"Resize", {x, none(), list({0.5})}, {{"nearest_mode", "round_prefer_ceil"}}}, {list({8, 32})});
  gives({"Resize", {x, none(), list({0.5})}, {linear}}, {list({4, 24})});
  gives({"Resize", {x, none(), list({0.5})}, {linear, {"antialias", 1}}}, {list({5, 23})});
  gives({"Resize", {x, none(), list({0.5})}, {{"mode", "cubic"}, {"cubic_coeff_a", -0.5}}}, {list({3.5, 24.5})});
  gives({"Resize", {x, list({}), list({}), ints({3})}, {linear, mapping("align_corners")}, 11}, {list({0, 12, 32})});
  gives({"Resize",
         {x, list({0.5, 1.5}), none(), ints({3})},
         {linear, mapping("tf_crop_and_resize"), {"extrapolation_value", -1.0}}},
        {list({12, 32, -1})});
  gives({"Resize", {counting({2, 4}), none(), none(), ints({2, 2})}, {{"keep_aspect_ratio_policy", "not_larger"}}},
        {row({1, 3})});
  gives({"Resize", {counting({10}), none(), list({0.7})}, {mapping("asymmetric"), {"nearest_mode", "floor"}}},
        {list({1, 2, 3, 5, 6, 8, 9})});
  gives({"Resize", {ints({(int64_t{1} << 60) + 1}), none(), ints({2})}},
        {ints({(int64_t{1} << 60) + 1, (int64_t{1} << 60) + 1})});
  gives({"Resize", {row({0, 8, 16, 32}), list({2, 0.6})}, {}, 10}, {floats({2, 2}, {0, 16, 0, 16})});
  gives({"Upsample", {list({0, 8}), list({2})}, {linear}, 9}, {list({0, 4, 8, 8})});
}

TEST_F(Values, Sampling) {
  const Tensor x = line({10, 20, 40});
  const Tensor grid = floats({1, 3, 1}, {-0.5, 1.5, -2});  // At 0.5, 2.5 and -1.
  const Argument corners{"align_corners", 1};
  gives({"GridSample", {x, grid}, {corners}}, {line({15, 20, 0})});
  gives({"GridSample", {x, grid}, {corners, {"padding_mode", "border"}}}, {line({15, 40, 10})});
  gives({"GridSample", {x, grid}, {corners, {"padding_mode", "reflection"}}}, {line({15, 30, 20})});
  gives({"GridSample", {x, grid}, {corners, {"mode", "nearest"}}}, {line({10, 40, 0})});
  gives({"GridSample", {x, line({-0.5})}, {corners, {"mode", "cubic"}}}, {line({(30 * 19 - 40 * 3) / 32.0})});
  gives({"GridSample", {counting({1, 1, 2, 2}), image_row({0.5, -0.5})}, {}, 16}, {image_row({2})});
  gives({"AffineGrid", {floats({1, 2, 3}, {2, 0, 1, 0, 1, 3}), ints({1, 1, 1, 2})}},
        {floats({1, 1, 2, 2}, {0, 3, 2, 3})});
  const std::vector<Tensor> regions{counting({2, 1, 3, 3}), floats({2, 4}, {0, 0, 2, 2, 1, 0, 2, 1}), ints({1, 0})};
  gives({"RoiAlign", regions}, {floats({2, 1, 1, 1}, {12, 2})});
  gives({"RoiAlign", regions, {}, 10}, {floats({2, 1, 1, 1}, {14, 4})});
  gives({"RoiAlign", regions, {{"mode", "max"}}}, {floats({2, 1, 1, 1}, {14, 2})});
  const Tensor boxes = floats({1, 3, 4}, {0, 0, 2, 2, 2, 3, 0, 0, 5, 5, 6, 6});  // The first two overlap by 2/3.
  gives({"NonMaxSuppression", {boxes, line({2, 3, 1}), ints({5}), one(0.6)}},
        {ints({0, 0, 1, 0, 0, 2}).reshaped({2, 3})});
  gives({"NonMaxSuppression", {boxes, line({2, 3, 1}), ints({5}), one(0.7), one(1)}},
        {ints({0, 0, 1, 0, 0, 0}).reshaped({2, 3})});
}

// `wrt` has a letter for each input that has a gradient. A variant of a large lowering may stop at a lower order.
void differentiates(const Call& call, std::string_view wrt, size_t output_count = 1, int order = 3) {
  const Net net = call.net(output_count);
  GradientOptions options;
  for (const std::string& output : net.operators[0].outputs) options.losses.emplace_back(output);
  for (const char letter : wrt) options.wrt.push_back({letter});
  EXPECT_TRUE(gradients_hold(net, call.fed(), options, order))
      << call.type << " of " << to_string(call.inputs[0].shape());
}

TEST(Gradients, OfConvolutionsAndPools) {
  const Argument by_two{"strides", {2}};
  const Argument three{"kernel_shape", {3}};
  differentiates({"Conv", {any({2, 4, 5}), any({2, 2, 2}), any({2})}, {{"group", 2}, {"auto_pad", "SAME_LOWER"}}},
                 "abc");
  differentiates({"ConvTranspose", {any({1, 2, 3}), any({2, 1, 2}), any({1})}, {by_two, {"output_padding", {1}}}},
                 "abc");
  differentiates({"ConvTranspose", {any({1, 2, 3}), any({2, 1, 3})}, {by_two, {"auto_pad", "SAME_LOWER"}}}, "ab");
  differentiates(
      {"CausalConvWithState", {any({2, 2, 3}), any({2, 1, 3}), any({2}), any({2, 2, 2})}, {{"activation", "silu"}}},
      "abcd", 2);
  differentiates({"DeformConv",
                  {any({1, 2, 2, 3}), any({2, 2, 2, 1}), any({1, 8, 1, 3}), any({2}), any({1, 4, 1, 3})},
                  {{"offset_group", 2}}},
                 "abcde");
  differentiates({"Col2Im", {any({2, 4, 2}), ints({3}), ints({2})}}, "a");
  differentiates({"LpPool", {any({1, 2, 6})}, {three, by_two, {"ceil_mode", 1}, {"p", 3}}}, "a");
  differentiates({"MaxUnpool", {any({1, 1, 3}), ints({1, 1, 3}).reshaped({1, 1, 3})}, {three}}, "a");
  for (const char* type : {"GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"})
    differentiates({type, {any({2, 2, 2, 2})}}, "a");
}

TEST(Gradients, OfNormalisationsAndLosses) {
  const std::vector<Tensor> batch{any({3, 2, 2}), any({2}), any({2}), any({2}), positive({2})};
  differentiates({"BatchNormalization", batch}, "abcde");
  differentiates({"BatchNormalization", batch, {{"training_mode", 1}}}, "abcde", 3);
  differentiates({"InstanceNormalization", {any({2, 2, 5}), any({2}), any({2})}}, "abc");
  differentiates({"GroupNormalization", {any({2, 4, 3}), any({4}), any({4})}, {{"num_groups", 2}}}, "abc");
  differentiates({"LayerNormalization", {any({2, 2, 3}), any({2, 3}), any({3})}, {{"axis", 1}}}, "abc", 3);
  differentiates({"LayerNormalization", {any({2, 5}), any({5}), any({5})}}, "c");
  differentiates({"RMSNormalization", {any({2, 5}), any({5})}}, "ab");
  differentiates({"LpNormalization", {any({3, 2})}, {{"axis", 0}}}, "a");
  differentiates({"MeanVarianceNormalization", {any({2, 2, 2, 2})}}, "a");
  differentiates({"LRN", {any({2, 4, 2})}, {{"size", 2}, {"alpha", 0.5}}}, "a");
  differentiates({"LogSoftmax", {any({2, 2, 3})}, {}, 11}, "a");
  const std::vector<Tensor> scored{any({2, 3, 2}), ints({0, 2, 7, 1}).reshaped({2, 2}), positive({3})};
  differentiates({"NegativeLogLikelihoodLoss", scored, {{"ignore_index", 7}}}, "ac");
  differentiates({"SoftmaxCrossEntropyLoss", scored, {{"ignore_index", 7}}}, "ac", 2);
  differentiates({"Dropout", {any({9}), one(0.5), Tensor::scalar(true)}, {{"seed", 3}}}, "a");
}

TEST(Gradients, OfAttention) {
  differentiates({"Attention",
                  {any({1, 2, 4}), any({1, 2, 2}), any({1, 2, 3}), any({2, 3}), any({1, 1, 1, 2}), any({1, 1, 1, 3})},
                  {{"q_num_heads", 2}, {"kv_num_heads", 1}, {"is_causal", 1}, {"softcap", 3.0}}},
                 "abcdef", 4);
  differentiates({"Attention", {any({2, 2, 2, 2}), any({2, 2, 3, 2}), any({2, 2, 3, 1}), bools(row({1, 0, 1}))}}, "abc",
                 1, 1);
  differentiates(
      {"RotaryEmbedding", {any({2, 2, 2, 3}), any({2, 2, 1}), any({2, 2, 1})}, {{"rotary_embedding_dim", 2}}}, "abc");
}

TEST(Gradients, OfImages) {
  for (const std::string mode : {"nearest", "linear", "cubic"}) {
    differentiates(
        {"Resize", {any({2, 3, 5}), none(), list({0.5, 1.7})}, {{"mode", mode}, {"axes", {-1, 1}}, {"antialias", 1}}},
        "a");
    differentiates(
        {"GridSample", {any({2, 2, 3, 2}), any({2, 1, 3, 2})}, {{"mode", mode}, {"padding_mode", "reflection"}}}, "ab",
        1, mode == "cubic" ? 3 : 1);
  }
  differentiates(
      {"Resize",
       {any({4}), list({0.3, 1.4}), none(), ints({5})},
       {{"mode", "linear"}, {"coordinate_transformation_mode", "tf_crop_and_resize"}, {"extrapolation_value", 2.0}}},
      "a");
  differentiates({"AffineGrid", {any({2, 2, 3}), ints({2, 1, 2, 3})}}, "a");
  for (const std::string mode : {"avg", "max"}) {
    differentiates({"RoiAlign",
                    {any({2, 2, 3, 4}), floats({2, 4}, {0.3, 0.4, 3.2, 2.1, 1.2, 0.6, 2.1, 1.3}), ints({1, 0})},
                    {{"mode", mode}, {"output_width", 2}}},
                   "ab", 1, mode == "avg" ? 3 : 1);
  }
}

TEST(Gradients, OfANormOfZerosAreZeros) {
  for (const char* type : {"GlobalLpPool", "LpNormalization"}) {
    const Call call{type, {line({0, 0})}};
    const auto [net, gradients] = differentiate(call.net(1), {.losses = {"y0"}, .wrt = {"a"}});
    EXPECT_TRUE(is_close(compiled(net, call.fed(), {gradients[0].name})[gradients[0].name], line({0, 0}))) << type;
  }
}

void refuses(const Call& call, std::string_view words, size_t output_count = 1) {
  for (const auto way : {interpreted, compiled}) {
    EXPECT_TRUE(fails_with([&] { way(call.net(output_count), call.fed(), {"y0"}); }, {call.type, words}));
  }
}

TEST(Refusals, NameTheCause) {
  const Tensor x = any({1, 1, 4});
  const Tensor heads = any({1, 2, 2, 2});
  const Tensor v = list({1});
  refuses({"Conv", {x, x}, {{"auto_pad", "SAME_UPPER"}, {"pads", {1, 1}}}}, "either pads or auto_pad");
  refuses({"Conv", {x, x}, {{"pads", {-1, 1}}}}, "out of range");
  refuses({"ConvTranspose", {x, x}, {{"output_shape", {4, 4}}}}, "output_shape must be");
  refuses({"MaxPool", {x}}, "kernel_shape");
  refuses({"MaxUnpool", {line({1}), ints({2}).reshaped({1, 1, 1})}, {{"kernel_shape", {2}}}}, "out of range");
  refuses({"BatchNormalization", {x, v, v, v, v}}, "no output 1", 3);
  refuses({"InstanceNormalization", {heads, v, v}}, "each of 2 channels");
  refuses({"GroupNormalization", {heads, v, v}, {{"num_groups", 3}}}, "cannot be reshaped");
  refuses({"LayerNormalization", {x, any({2, 1, 4})}}, "does not broadcast");
  refuses({"SoftmaxCrossEntropyLoss", {any({1, 2}), ints({2})}}, "label 2 is out of range");
  refuses({"NegativeLogLikelihoodLoss", {any({2, 2}), ints({0})}}, "the labels must be");
  refuses({"Dropout", {x, one(1), Tensor::scalar(true)}}, "below 1");
  refuses({"Attention", {x, x, x}}, "rank 4");
  refuses({"Attention", {heads, heads, heads}, {{"q_num_heads", 4}, {"kv_num_heads", 2}}}, "that many heads");
  refuses({"Attention", {any({1, 3, 2, 2}), heads, heads}}, "multiple");
  refuses({"Resize", {x, none(), list({2})}}, "each of 3 axes");
  refuses({"Resize", {v, none(), list({0})}}, "out of range for a scale");
  refuses({"Resize", {v, none(), list({2}), ints({2})}}, "not both");
  refuses({"Resize", {v, none(), list({2})}, {{"mode", "area"}}}, "must be one of");
  refuses({"Upsample", {x, list({1, 1, 0.5})}, {}, 9}, "at least 1");
  refuses({"GridSample", {x, any({1, 2, 2})}}, "the grid must be");
  refuses({"RoiAlign", {heads, row({0, 0, 1, 1}), ints({1})}}, "out of range");
  refuses({"Col2Im", {x, ints({2}), ints({3})}}, "does not fit");
}

}  // namespace
}  // namespace backflow::test
