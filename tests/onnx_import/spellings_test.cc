// What the standard allows, and most exporters do not write.
#include <backflow/io.h>
#include <backflow/onnx.h>

#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

void expect_y(const Net& net, const TensorMap& inputs, const Tensor& y) {
  for (const auto engine : {interpreted, compiled}) EXPECT_TRUE(is_close(engine(net, inputs, {"y"}).at("y"), y));
}

Text to_float32(const Text& from, const Text& to) { return node("Cast", from, to, attribute("to", "i: 1")); }

// Both are 1 and -2.5.
constexpr const char* kHalfWeights[] = {
    "initializer { name: 'w' data_type: 10 dims: 2 int32_data: [15360, 49408] }",
    R"(initializer { name: 'w' data_type: 16 dims: 2 raw_data: '\200\077\040\300' })"};

TEST(OnnxSpellings, TheHighestImportOfTheStandardCounts) {
  const Text softmax = graph("x", node("Softmax", "x", "y"), "y");
  for (const Net& net : {load_model(softmax, "opset_import { domain: 'ai.onnx' version: 13 }", 11),
                         load_model(softmax, "opset_import { version: 11 }", 13)}) {
    expect_y(net, {{"x", floats({1, 2, 1}, {0, 0})}}, floats({1, 2, 1}, {1, 1}));
  }
}

TEST(OnnxSpellings, NotesAndHintsAreIgnored) {
  const Text notes = attribute("__note", "s: 'a'") + attribute("consumed_inputs", "ints: 1");
  expect_y(load_model(graph("x", node("Neg", "x", "y", notes), "y"), "", 1), {{"x", floats({}, {2})}},
           floats({}, {-2}));
}

TEST(OnnxSpellings, StringsMatterOnlyWhereTheyAreRead) {
  const Text strings =
      "initializer { name: 'a' data_type: 8 string_data: 'cat' } input { name: 'a' type { tensor_type { elem_type: 8 } "
      "} }" +
      node("Constant", "", "b", attribute("value_strings", "strings: 'dog'"));
  const Net net = load_model(graph("x", strings + node("Neg", "x", "y"), "y"));
  EXPECT_EQ(net.inputs, std::vector<std::string>{"x"});
  expect_y(net, {{"x", floats({}, {2})}}, floats({}, {-2}));
  for (const char* name : {"a", "b"}) {
    EXPECT_TRUE(
        fails_with([&] { load_model(graph("", strings + to_float32(name, "y"), "y")); }, {"string is not supported"}));
  }
}

TEST(OnnxSpellings, HalfWeightsAreComputedWithAsFloat32) {
  for (const Text weights : kHalfWeights) {
    const Text picked = weights + node("Gather", "w i", "row");
    for (const Text& use : {to_float32("row", "y"), node("Identity", "row", "y"), node("Min", "row row", "y")}) {
      expect_y(load_model(graph("i", picked + use, "y")), {{"i", ints({1, 0})}}, floats({2}, {-2.5, 1}));
    }
  }
}

TEST(OnnxSpellings, HalfWeightsAreWrittenBackInTheirType) {
  const Scratch scratch;
  const std::string path = scratch.write("a.onnx", model_bytes(graph("", kHalfWeights[0] + to_float32("w", "y"), "y")));
  // Both lie halfway between two float16s.
  save_onnx_weights(path, {{"w", floats({2}, {2049, 2051})}}, scratch.path("b.onnx"));
  EXPECT_EQ(load_net(scratch.path("b.onnx")).initializers.at("w"), floats({2}, {2048, 2052}));
  EXPECT_TRUE(fails_with([&] { save_onnx_weights(path, {{"w", floats({2}, {1, 1e5})}}, path); },
                         {"\"w\": 100000 is beyond the range of float16"}));
}

TEST(OnnxSpellings, AnOptionalInputNeedNotBeFed) {
  const Text branches =
      subgraph("then_branch", "", node("OptionalGetElement", "p", "b") + node("Mul", "x b", "t"), "t") +
      subgraph("else_branch", "", node("Neg", "x", "t"), "t");
  const Net net = load_model(graph("x",
                                   "input { name: 'o' type { optional_type {} } }" + node("Identity", "o", "p") +
                                       node("OptionalHasElement", "p", "has") + node("If", "has", "y", branches),
                                   "y"));
  const Scratch scratch;
  TensorMap inputs{{"x", floats({}, {2})}};
  for (const float y : {-2.0F, 6.0F}) {
    expect_y(net, inputs, floats({}, {y}));
    std::vector<std::string> wrt{"x"};
    if (inputs.contains("o")) wrt.emplace_back("o");
    EXPECT_TRUE(gradients_hold(net, inputs, {{"y"}, wrt}));
    export_onnx(net, scratch.path("a.onnx"), {.examples = inputs, .fetch = {"y"}});
    expect_y(load_net(scratch.path("a.onnx")), inputs, floats({}, {y}));
    inputs["o"] = floats({}, {3});
  }
}

TEST(OnnxSpellings, ALoopsBodyChoosesTheRankOfItsCounterAndCondition) {
  const auto vector = [](const Text& name) {
    return "input { name: '" + name + "' type { tensor_type { shape { dim { dim_value: 1 } } } } }";
  };
  const Text body = subgraph("body", "", vector("i") + vector("go") + node("Gather", "x i", "row"), "go row go");
  const Net net = load_model(graph("x n", node("Loop", "n", "y conditions", body), "y conditions"));
  const TensorMap inputs{{"x", floats({3}, {4, 5, 6})}, {"n", ints({2})}};
  expect_y(net, inputs, floats({2, 1}, {4, 5}));
  EXPECT_EQ(compiled(net, inputs, {"conditions"}).at("conditions").shape(), (Shape{2, 1}));
  EXPECT_TRUE(gradients_hold(net, inputs, {{"y"}, {"x"}}));
}

TEST(OnnxSpellings, BatchNormalizationTakesAVectorAsOneChannel) {
  const TensorMap inputs{{"x", floats({2}, {1, 5})}, {"two", floats({1}, {2})}, {"four", floats({1}, {4})}};
  for (const int training : {0, 1}) {
    const Text settings = attribute("epsilon", "f: 0") + attribute("training_mode", "i: " + std::to_string(training));
    const Net net =
        load_model(graph("x two four", node("BatchNormalization", "x two four two four", "y", settings), "y"));
    expect_y(net, inputs, training == 1 ? floats({2}, {2, 6}) : floats({2}, {3, 7}));
  }
}

}  // namespace
}  // namespace backflow::test
