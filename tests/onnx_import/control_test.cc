// If, Loop, Scan and sequences: values by arithmetic, and derivatives to third order by finite differences.
#include <backflow/io.h>
#include <fmt/format.h>

#include <random>

#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

Tensor scalar(float value) { return Tensor::scalar(value); }
Tensor count(int64_t value) { return Tensor::scalar(value); }

// In both engines and after saving; then the derivatives of all that is expected, by every float input.
void expect_results(const Net& net, const TensorMap& inputs, const TensorMap& expected) {
  std::vector<std::string> fetch;
  GradientOptions options;
  for (const auto& [name, tensor] : expected) {
    fetch.push_back(name);
    if (is_float(tensor.dtype())) options.losses.emplace_back(name);
  }
  for (const auto& [name, tensor] : inputs) {
    if (is_float(tensor.dtype())) options.wrt.push_back(name);
  }
  for (const TensorMap& results : {interpreted(net, inputs, fetch), compiled(parse_net(to_text(net)), inputs, fetch)}) {
    for (const auto& [name, tensor] : expected) EXPECT_TRUE(is_close(results.at(name), tensor)) << name;
  }
  EXPECT_TRUE(gradients_hold(net, inputs, options));
}

Text declared_output(const Text& name, const Text& dims) {
  return "output { name: '" + name + "' type { tensor_type { elem_type: 1 shape { " + dims + " } } } }";
}

TEST(OnnxIf, BranchesReadOuterValuesAndMayDifferInShape) {
  const Text branches = subgraph("then_branch", "", node("Mul", "x x", "t"), "t x") +
                        subgraph("else_branch", "", node("Concat", "x x", "t", attribute("axis", "i: 0")), "t t");
  const Net net = load_model(graph("c x", node("If", "c", "y z", branches), "y z"));
  const Tensor x = floats({1}, {3});
  const Tensor twice = floats({2}, {3, 3});
  expect_results(net, {{"c", Tensor::scalar(true)}, {"x", x}}, {{"y", floats({1}, {9})}, {"z", x}});
  expect_results(net, {{"c", Tensor::scalar(false)}, {"x", x}}, {{"y", twice}, {"z", twice}});
}

TEST(OnnxLoop, CarriesChangeAllAtOnce) {
  // (a, b) = (a * b, a), and the scan outputs are the old b and the trip.
  const Text body = subgraph("body", "i go a b", node("Mul", "a b", "ab"), "go ab a b i");
  const Net net = load_model(graph("n x w", node("Loop", "n - x w", "y z old trips", body), "y z old trips"));
  expect_results(net, {{"n", count(3)}, {"x", scalar(2)}, {"w", scalar(0.5)}},
                 {{"y", scalar(2)}, {"z", scalar(2)}, {"old", floats({3}, {0.5, 2, 1})}, {"trips", ints({0, 1, 2})}});
}

TEST(OnnxLoop, AfterNoTripsAScanOutputHasTheDeclaredShape) {
  const Text nodes = graph("i go a", node("Mul", "a a", "b"), "go b") +
                     declared_output("b", "dim { dim_param: 'n' } dim { dim_value: 2 }");
  const Net net =
      load_model(graph("n c x", node("Loop", "n c x", "y all", attribute("body", "g {" + nodes + "}")), "y all"));
  const Tensor x = floats({1, 2}, {1, 2});
  for (const bool by_count : {true, false}) {
    expect_results(net, {{"n", count(by_count ? 0 : 5)}, {"c", Tensor::scalar(by_count)}, {"x", x}},
                   {{"y", x}, {"all", floats({0, 0, 2}, {})}});
  }
}

TEST(OnnxLoop, AWhileMayGrowItsCarry) {
  const Text step = node("Mul", "a w", "aw") + node("Concat", "a aw", "b", attribute("axis", "i: 0")) +
                    integer("one", 1) + node("Less", "i one", "again");
  for (const char* inputs : {"most c x", "- c x"}) {
    const Text loop = node("Loop", inputs, "y", subgraph("body", "i go a", step, "again b"));
    expect_results(load_model(graph("c x w", integer("most", INT64_MAX) + loop, "y")),
                   {{"c", Tensor::scalar(true)}, {"x", floats({1}, {3})}, {"w", scalar(2)}},
                   {{"y", floats({4}, {3, 6, 6, 12})}});
  }
}

Text running_product(const Text& inputs, const Text& settings) {
  const Text body = subgraph("body", "s e", node("Mul", "s e", "t"), "t t");
  return graph("s0 x", node("Scan", inputs, "y all", body + attribute("num_scan_inputs", "i: 1") + settings), "y all");
}

TEST(OnnxScan, AxesAndDirections) {
  const TensorMap inputs{{"s0", floats({2}, {1, 1})}, {"x", floats({2, 3}, {1, 2, 3, -1, 0.5, 4})}};
  const Text columns = attribute("scan_input_axes", "ints: -1");
  const Text backwards = attribute("scan_input_directions", "ints: 1");
  const Text prepended = attribute("scan_output_directions", "ints: 1") + attribute("scan_output_axes", "ints: -1");
  const std::pair<Text, Tensor> cases[] = {
      {columns, floats({3, 2}, {1, -1, 2, -0.5, 6, -2})},
      {columns + backwards, floats({3, 2}, {3, 4, 6, 2, 6, -2})},
      {columns + prepended, floats({2, 3}, {6, 2, 1, -2, -0.5, -1})},
  };
  for (const auto& [settings, all] : cases) {
    expect_results(load_model(running_product("s0 x", settings)), inputs, {{"y", floats({2}, {6, -2})}, {"all", all}});
  }
  expect_results(load_model(running_product("- s0 x", ""), "", 8), inputs,
                 {{"y", floats({2}, {6, -2})}, {"all", floats({2, 3}, {1, 2, 6, -1, -0.5, -2})}});
  expect_results(load_model(running_product("s0 x", "")), {{"s0", scalar(2)}, {"x", floats({0}, {})}},
                 {{"y", scalar(2)}, {"all", floats({0}, {})}});
}

TEST(OnnxScan, InputsThatTheBodyIgnoresGetZerosAndMustBeEquallyLong) {
  const Text body = subgraph("body", "a b", node("Mul", "a a", "t"), "t") + attribute("num_scan_inputs", "i: 2");
  const Net net = load_model(graph("x z", node("Scan", "x z", "y", body), "y"));
  expect_results(net, {{"x", floats({2}, {2, 3})}, {"z", floats({2}, {1, 1})}}, {{"y", floats({2}, {4, 9})}});
  EXPECT_TRUE(fails_with([&] { interpreted(net, {{"x", floats({2}, {2, 3})}, {"z", floats({1}, {1})}}, {"y"}); },
                         {"float32[1]", "length 2"}));
}

TEST(OnnxSequences, ALoopAppendsAndReadsBack) {
  // Each new element is the last times the first.
  const Text step = node("SequenceAt", "s back", "last") + node("SequenceAt", "s front", "first") +
                    node("Mul", "last first", "next") + node("SequenceInsert", "s next", "t");
  const Text nodes =
      integer("back", -1) + integer("front", 0) + node("SequenceConstruct", "x", "start") +
      node("Loop", "n - start", "list", subgraph("body", "i go s", step, "go t")) +
      node("SequenceLength", "list", "length") + node("SequenceAt", "list back", "z") +
      node("ConcatFromSequence", "list", "y", attribute("axis", "i: -1") + attribute("new_axis", "i: 1"));
  const Net net = load_model(graph("n x", nodes, "y z length"));
  const TensorMap inputs{{"n", count(2)}, {"x", floats({2}, {2, -1})}};
  expect_results(net, inputs, {{"y", floats({2, 3}, {2, 4, 8, -1, 1, -1})}, {"length", count(3)}});
  expect_results(net, inputs, {{"z", floats({2}, {8, -1})}});
}

TEST(OnnxSequences, RandomEditsAgreeWithAVector) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::vector<float>> model{{1, 0.5}, {-1}, {0.75, 1.5}};
    Text nodes = node("SplitToSequence", "x sizes", "s0");
    const int edits = 4;
    for (int i = 0; i < edits; ++i) {
      const auto pick = [&](const char* name, int64_t places) {
        const auto index = static_cast<int64_t>(random() % places);
        const bool from_end = index < std::ssize(model) && random() % 2 == 0;
        nodes += integer(fmt::format("{}{}", name, i), from_end ? index - std::ssize(model) : index);
        return index;
      };
      const int64_t from = pick("from", std::ssize(model));
      if (model.size() > 1 && random() % 2 == 0) {
        model.erase(model.begin() + from);
        nodes += node("SequenceErase", fmt::format("s{0} from{0}", i), fmt::format("s{}", i + 1));
        continue;
      }
      std::vector<float> sines = model[from];
      for (float& value : sines) value = std::sin(value);
      model.insert(model.begin() + pick("to", std::ssize(model) + 1), sines);
      nodes += node("SequenceAt", fmt::format("s{0} from{0}", i), fmt::format("e{}", i));
      nodes += node("Sin", fmt::format("e{}", i), fmt::format("f{}", i));
      nodes += node("SequenceInsert", fmt::format("s{0} f{0} to{0}", i), fmt::format("s{}", i + 1));
    }
    nodes += node("ConcatFromSequence", fmt::format("s{}", edits), "all", attribute("axis", "i: 0"));
    std::vector<float> squares;
    for (const std::vector<float>& element : model) {
      for (const float value : element) squares.push_back(value * value);
    }
    SCOPED_TRACE(nodes);
    expect_results(load_model(graph("x sizes", nodes + node("Mul", "all all", "y"), "y")),
                   {{"x", floats({5}, {1, 0.5, -1, 0.75, 1.5})}, {"sizes", ints({2, 1, 2})}},
                   {{"y", floats({std::ssize(squares)}, squares)}});
  }
}

TEST(OnnxSequences, EveryWayToSplit) {
  const std::tuple<Text, Text, Tensor> cases[] = {
      {"x", "", floats({1, 1}, {3})},
      {"x", attribute("keepdims", "i: 0"), floats({1}, {3})},
      {"x one", attribute("keepdims", "i: 0"), floats({1}, {3})},
      {"x two", "", floats({1, 1}, {3})},
      {"x five", "", floats({1, 3}, {1, 2, 3})},
  };
  for (const auto& [inputs, settings, last] : cases) {
    const Text nodes = integer("one", 1) + integer("two", 2) + integer("five", 5) + integer("back", -1) +
                       node("SplitToSequence", inputs, "s", attribute("axis", "i: 1") + settings) +
                       node("SequenceAt", "s back", "y");
    expect_results(load_model(graph("x", nodes, "y")), {{"x", floats({1, 3}, {1, 2, 3})}}, {{"y", last}});
  }
}

TEST(OnnxModels, PyTorchsResizeAlignsTheCornersOfTheRoundedOutput) {
  const Text nodes =
      node("Resize", "x - scales", "y",
           attribute("mode", R"(s: "linear")") + attribute("coordinate_transformation_mode", R"(s: "align_corners")"));
  const TensorMap fed{{"x", floats({5}, {0, 3, 6, 9, 12})}, {"scales", floats({1}, {0.5})}};
  const auto resized = [&](const Text& more) {
    return compiled(load_model(graph("x scales", nodes, "y"), more), fed, {"y"}).at("y");
  };
  EXPECT_TRUE(is_close(resized(""), floats({2}, {0, 8})));
  EXPECT_TRUE(is_close(resized(R"(producer_name: "pytorch")"), floats({2}, {0, 12})));
}

TEST(OnnxSequences, AnErasedElementThatNothingReadsKeepsItsField) {
  const Text nodes =
      node("SplitToSequence", "x", "s") + node("SequenceErase", "s", "t") + node("SequenceLength", "t", "y");
  EXPECT_EQ(compiled(load_model(graph("x", nodes, "y")), {{"x", floats({3}, {1, 2, 3})}}, {"y"}).at("y"), count(2));
}

TEST(OnnxSequences, MisuseIsRefused) {
  const Text axis = attribute("axis", "i: 0");
  const std::pair<Text, const char*> cases[] = {
      {integer("p", 2) + node("SequenceAt", "s p", "y"), "outside the sequence"},
      {integer("p", -3) + node("SequenceAt", "s p", "y"), "outside the sequence"},
      {integer("p", INT64_MIN) + node("SequenceAt", "s p", "y"), "outside the sequence"},
      {integer("p", 3) + node("SequenceInsert", "s x p", "t") + node("SequenceLength", "t", "y"),
       "outside the sequence"},
      {node("ConcatFromSequence", "s", "y", axis + attribute("new_axis", "i: 1")), "cannot be joined"},
      {node("SequenceEmpty", "", "t") + node("ConcatFromSequence", "t", "y", axis), "is empty"},
      {node("SequenceLength", "x", "y"), "a sequence is needed"},
  };
  for (const auto& [nodes, words] : cases) {
    const Net net = load_model(graph("x z", node("SequenceConstruct", "x z", "s") + nodes, "y"));
    for (const auto engine : {interpreted, compiled}) {
      EXPECT_TRUE(
          fails_with([&] { engine(net, {{"x", floats({1}, {1})}, {"z", floats({2}, {1, 2})}}, {"y"}); }, {words}));
    }
  }
}

TEST(OnnxOptionals, ABranchMayLeaveOneEmpty) {
  const Text branches = subgraph("then_branch", "", node("Optional", "x", "some"), "some") +
                        subgraph("else_branch", "", node("Optional", "", "none", attribute("type", "tp {}")), "none");
  const Text use = subgraph("then_branch", "", node("OptionalGetElement", "o", "e") + node("Mul", "e e", "t"), "t") +
                   subgraph("else_branch", "", "", "x");
  const Text nodes =
      node("If", "c", "o", branches) + node("OptionalHasElement", "o", "has") + node("If", "has", "y", use);
  for (const bool is_there : {true, false}) {
    expect_results(load_model(graph("c x", nodes, "y")), {{"c", Tensor::scalar(is_there)}, {"x", scalar(3)}},
                   {{"y", scalar(is_there ? 9 : 3)}});
  }
}

}  // namespace
}  // namespace backflow::test
