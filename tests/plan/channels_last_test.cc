// Convolutional nets, whose plans keep the channels last.
#include <functional>
#include <map>
#include <random>

#include "tests/support/nets.h"
#include "tests/support/optimized.h"

namespace backflow::test {
namespace {

class ChannelsLast : public testing::Test {
 protected:
  std::string apply(const char* type, std::vector<std::string> in, Arguments arguments = {}) {
    const std::string out = "t" + std::to_string(net.operators.size());
    net.add(type, std::move(in), {out}, std::move(arguments)).domain = "backflow";
    return out;
  }
  std::string list(const std::vector<int64_t>& values) { return apply("Constant", {}, {{"value", ints(values)}}); }
  std::string weight(const Shape& shape, double low = -0.5, double high = 0.5) {
    wrt.push_back("w" + std::to_string(wrt.size()));
    inputs[wrt.back()] = random_tensor(shape, wrt.size(), low, high);
    return wrt.back();
  }
  std::string conv(const std::string& x, int64_t from, int64_t to, int64_t side, int64_t stride = 1,
                   int64_t groups = 1) {
    const int64_t pad = side / 2;
    return apply("Conv", {x, weight({to, from / groups, side, side})},
                 {{"pads", {pad, pad, pad, pad}}, {"strides", {stride, stride}}, {"groups", groups}});
  }
  std::string norm(const std::string& x, int64_t channels) {
    const std::string y = x + "_normal";
    net.add("Standardize", {x}, {y, x + "_mean", x + "_variance", x + "_factor"}, {{"epsilon", 1e-5F}}).domain =
        "backflow";
    return apply("Add", {apply("Mul", {y, weight({channels, 1, 1}, 0.5, 1.5)}), weight({channels, 1, 1})});
  }
  std::string relu(const std::string& x) { return apply("Relu", {x}); }
  std::string max_pool(const std::string& x) {
    return apply("MaxPool", {x}, {{"kernel", {3, 3}}, {"strides", {2, 2}}, {"pads", {1, 1, 1, 1}}});
  }

  // Holds the plan for `y`, its gradients and `fetch` to the interpreter, and counts the primitives in it.
  void check(const std::string& y, std::vector<std::string> fetch = {}) {
    inputs["dy"] = random_tensor(interpreted(net, inputs, {y})[y].shape(), 99);
    const auto [training, gradients] = differentiate(net, {.losses = {{y, "dy"}}, .wrt = wrt});
    fetch.push_back(y);
    for (const auto& [name, gradient] : gradients) fetch.push_back(gradient);
    EXPECT_TRUE(plan_agrees(training, inputs, fetch, 2e-4));

    const Optimized optimized(training, inputs, fetch);
    for_each_node(optimized.graph().top(), [&](const Node& node) { ++counts[node.primitive->name]; });
    listing = to_string(optimized.graph());
  }
  int conversions() { return counts["ChannelsFirst"] + counts["ChannelsLast"] + counts["Transpose"]; }

  Net net;
  TensorMap inputs{{"x", random_tensor({2, 3, 12, 10}, 100)}};
  std::vector<std::string> wrt;
  std::map<std::string_view, int> counts;
  std::string listing;
};

TEST_F(ChannelsLast, AResidualNetIsConvertedOnlyAtItsInput) {
  const std::string stem = max_pool(relu(norm(conv("x", 3, 6, 5), 6)));
  const std::string inner = relu(norm(conv(stem, 6, 6, 3), 6));
  const std::string block = relu(apply("Add", {norm(conv(inner, 6, 6, 1), 6), stem}));
  const std::string joined = relu(apply("Add", {norm(conv(block, 6, 9, 3, 2), 9), norm(conv(block, 6, 9, 1, 2), 9)}));
  check(apply("ReduceMean", {joined, list({2, 3})}));
  EXPECT_EQ(conversions(), 1) << listing;
  for (const char* name : {"ChannelMoments", "Normalize", "NormalizeSums", "NormalizeGradient"})
    EXPECT_EQ(counts[name], 5) << name << listing;
  for (const char* name : {"Mul", "Relu", "Add", "SumTo"}) EXPECT_EQ(counts[name], 0) << name << listing;
  EXPECT_EQ(counts["NhwcMaxPool"], 1) << listing;
}

TEST_F(ChannelsLast, ConvolutionsTakeInSumsAndRelus) {
  const std::string first = relu(apply("Add", {conv("x", 3, 8, 3), weight({1, 8, 1, 1})}));
  const std::string second = relu(apply("Add", {first, conv(first, 8, 8, 3, 1, 8)}));
  check(conv(max_pool(second), 8, 5, 3));
  EXPECT_EQ(conversions(), 3) << listing;
  for (const char* name : {"Relu", "ReluGradient", "Add", "Sum"}) EXPECT_EQ(counts[name], 0) << name << listing;
}

TEST_F(ChannelsLast, ItPassesJoinsGatesAndMeans) {
  const std::string joined = apply("Concat", {conv("x", 3, 5, 3), apply("Tanh", {conv("x", 3, 3, 1)})}, {{"axis", 1}});
  const std::string means = apply("ReduceMean", {joined, list({2, 3})}, {{"keep_dims", 1}});
  const std::string gated = apply("Mul", {joined, apply("Sigmoid", {conv(means, 8, 8, 1)})});
  const std::string placed = apply("Add", {apply("AveragePool", {gated}, {{"kernel", {2, 2}}}), weight({11, 1})});
  check(apply("Transpose", {apply("Reshape", {placed, list({2, 8, 99})})}, {{"axes", {0, 2, 1}}}));
  EXPECT_EQ(conversions(), 1) << listing;
}

TEST_F(ChannelsLast, ConvolutionsDoThePaddingBeforeThem) {
  const std::string zero = apply("Constant", {}, {{"value", Tensor::scalar(0.0F)}});
  const std::string same = apply("Pad", {conv("x", 3, 16, 3), list({0, 0, 0, 0, 0, 0, 0, 0}), zero});
  const std::string uneven = apply("Pad", {conv(same, 16, 16, 1), list({0, 0, 0, 2, 0, 0, 1, 4}), zero});
  const std::string wide = apply("Pad", {conv(uneven, 16, 16, 3, 2, 16), list({0, 0, 1, 1, 0, 0, 1, 0}), zero});
  check(apply("ReduceMean", {conv(conv(wide, 16, 16, 3), 16, 4, 1), list({2, 3})}));
  EXPECT_EQ(conversions(), 1) << listing;
  EXPECT_EQ(counts["Pad"], 2) << listing;  // They crop the gradients.
}

TEST_F(ChannelsLast, OtherPaddingMovesAsItIs) {
  const auto number = [&](float value) { return apply("Constant", {}, {{"value", Tensor::scalar(value)}}); };
  std::string h = apply("Pad", {conv("x", 3, 6, 3), list({0, 0, 1, 2, 0, 0, 0, 1}), number(2)});
  h = apply("Pad", {conv(h, 6, 6, 3), list({0, 0, -1, 2, 0, 0, 1, -2}), number(0)});
  h = apply("Pad", {conv(h, 6, 6, 3), list({0, 1, 0, 1, 0, 1, 0, 0}), number(0)});
  h = apply("Pad", {conv(h, 8, 6, 3), list({0, 0, 1, 1, 0, 0, 2, 1}), number(0)}, {{"mode", "reflect"}});
  h = apply("Pad", {conv(h, 6, 6, 3), list({0, 0, 1, 0, 0, 0, 0, 2}), number(0)});
  check(conv(h, 6, 4, 1));
}

TEST_F(ChannelsLast, PatchesAreOneProduct) {
  const std::string patches = apply("Conv", {"x", weight({7, 3, 4, 5}), weight({7})}, {{"strides", {4, 5}}});
  check(apply("Transpose", {apply("Reshape", {patches, list({2, 7, 6})})}, {{"axes", {0, 2, 1}}}));
  EXPECT_EQ(conversions(), 1) << listing;
  EXPECT_EQ(counts["NhwcConv"] + counts["NhwcConvWeightGradient"], 0) << listing;
}

TEST_F(ChannelsLast, OtherReadersGetTheChannelsFirst) {
  const std::string raw = conv("x", 3, 6, 3), normal = norm(raw, 6), active = relu(normal);
  const std::string odd = apply("Softmax", {active}, {{"axis", 2}});
  check(conv(apply("Add", {odd, conv(active, 6, 6, 1, 1, 2)}), 6, 4, 3),
        {raw, raw + "_normal", raw + "_mean", raw + "_variance", normal, active});
  EXPECT_EQ(counts["Conv"] + counts["Standardize"], 0) << listing;
}

TEST_F(ChannelsLast, ItStaysRightAroundABranch) {
  const std::string h = relu(norm(conv("x", 3, 6, 3), 6));
  const size_t before = net.operators.size();
  apply("Identity", {max_pool(relu(norm(conv(h, 6, 6, 3), 6)))});
  Net yes, no;
  yes.operators.assign(net.operators.begin() + before, net.operators.end());
  yes.operators.back().outputs = {"merged"};
  no.add("MaxPool", {h}, {"merged"}, {{"kernel", {2, 2}}, {"strides", {2, 2}}}).domain = "backflow";
  net.operators.resize(before);
  net.add("If", {"go"}, {}, {{"then_net", yes}, {"else_net", no}});
  const std::string y = conv("merged", 6, 4, 3);
  for (const bool go : {true, false}) {
    inputs["go"] = Tensor::scalar(go);
    check(y);
  }
}

TEST_F(ChannelsLast, ALargeNormalisationIsDoneAgainForTheNextFilter) {
  inputs["x"] = random_tensor({4, 1, 128, 128}, 100);
  const std::string active = relu(norm(conv("x", 1, 4, 1), 4));
  check(conv(active, 4, 1, 1, 16));
  EXPECT_EQ(counts["Normalize"], 2) << listing;
}

// Each layer keeps the shape [2, 4, 6, 5], and reads the last one and any other. Every other net is differentiated
// twice.
TEST_F(ChannelsLast, RandomNetsAgreeWithTheInterpreter) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    net = {};
    wrt.clear();
    inputs.clear();
    std::vector<std::string> maps{weight({2, 4, 6, 5})}, fetch;
    const Arguments same{{"kernel", {3, 2}}, {"pads", {1, 0, 1, 1}}};
    while (maps.size() < 9) {
      const std::string x = maps.back(), other = maps[random() % maps.size()];
      const auto side = [&](int64_t size) { return random() % 2 == 0 ? size : 1; };
      const std::function<std::string()> layers[] = {
          [&] { return conv(x, 4, 4, side(3), 1, side(2) * side(2)); },
          [&] { return norm(conv(x, 4, 4, side(3)), 4); },
          [&] { return relu(norm(apply("Tanh", {x}), 4)); },
          [&] { return relu(x); },
          [&] { return apply("Add", {x, other}); },
          [&] { return apply("Mul", {weight({side(2), side(4), side(6), side(5)}), x}); },
          [&] {
            return apply("Sub",
                         {x, apply("ReduceMean", {other, list({side(3), side(2) * 2 - 2})}, {{"keep_dims", 1}})});
          },
          [&] { return apply(side(2) == 1 ? "MaxPool" : "AveragePool", {x}, same); },
          [&] { return conv(apply("Concat", {other, x}, {{"axis", -3}}), 8, 4, side(3)); },
          [&] { return apply("ConvInputGradient", {x, weight({4, 4, 3, 2})}, same); },
          [&] {
            const std::string turned = apply("Transpose", {x}, {{"axes", {0, 2, 3, 1}}});
            return apply("Transpose", {apply("Softmax", {turned}, {{"axis", -1}})}, {{"axes", {0, 3, 1, 2}}});
          }};
      maps.push_back(layers[maps.size() == 1 ? 0 : random() % std::size(layers)]());
      if (random() % 8 == 0) fetch.push_back(maps.back());
    }
    std::erase_if(wrt, [&](const std::string& name) { return name != "w1" && random() % 4 == 0; });
    std::string y = maps.back();
    if (seed % 2 == 1) {
      inputs["first_dy"] = random_tensor({2, 4, 6, 5}, seed);
      const auto [first, gradients] = differentiate(net, {.losses = {{y, "first_dy"}}, .wrt = {"w1"}});
      net = first;
      for (const auto& [name, gradient] : gradients) y = gradient;
    }
    check(y, fetch);
  }
}

}  // namespace
}  // namespace backflow::test
