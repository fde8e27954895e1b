// The work of planning grows as the graph does.
#include "controlflow/lift.h"
#include "passes/passes.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

// Loops, or loops and branches by turns, with a weight at each level.
void add_levels(Net& net, int depth, bool has_branches) {
  if (depth == 0) return;
  const auto body = [&](Net& inner) {
    inner.add("Mul", {"x", "w" + std::to_string(depth)}, {"x"});
    add_levels(inner, depth - 1, has_branches);
  };
  has_branches&& depth % 2 == 0 ? net.add_if("go", body) : net.add_while("go", body);
}

TEST(Growth, EachNodeOfNestedLoopsIsTypedOnlyAFewTimes) {
  constexpr int kDepth = 40;
  for (const bool has_branches : {false, true}) {
    Net net;
    add_levels(net, kDepth, has_branches);
    GradientOptions options{.losses = {"x"}};
    for (int level = 1; level <= kDepth; ++level) options.wrt.push_back("w" + std::to_string(level));
    const auto [training, gradients] = differentiate(net, options);
    std::vector<std::string> inputs = options.wrt, results;
    inputs.insert(inputs.end(), {"x", "go"});
    for (const Gradient& gradient : gradients) results.push_back(gradient.name);
    std::vector<Type> input_types(kDepth + 1, Type::tensor(DType::kFloat32, {3}));
    input_types.push_back(Type::tensor(DType::kBool, {}));

    const Lifted lifted(training, inputs, results);
    const Types types(lifted.graph, input_types);
    int64_t nodes = 0;
    for_each_node(lifted.graph.top(), [&](const Node&) { ++nodes; });
    EXPECT_LE(types.rules_applied(), 3 * nodes);
    for (const Value result : lifted.graph.top().results) {
      EXPECT_EQ(to_string(types[result->node->inputs[0]]), "float32[3]");
    }
  }
}

TEST(Growth, AChangeOfTypeReachesARegionThatOnlyCapturesIt) {
  Net net;
  net.add_while("go", [](Net& outer) {
    outer.add_while("go", [](Net& inner) {
      inner.add_if(
          "go", [](Net& branch) { branch.add("Sin", {"x"}, {"y"}); },
          [](Net& branch) { branch.add("Cos", {"start"}, {"y"}); });
    });
    outer.add("Concat", {"x", "x"}, {"x"}, {{"axis", 0}}).domain = "backflow";
  });
  const std::vector<std::string> inputs{"go", "x", "y", "start"}, results{"y"};
  const Lifted lifted(net, inputs, results);
  const Type vector = Type::tensor(DType::kFloat32, {3});
  const Types types(lifted.graph, {Type::tensor(DType::kBool, {}), vector, vector, vector});
  EXPECT_EQ(to_string(types[lifted.graph.top().results[0]]), "float32[?]");
}

}  // namespace
}  // namespace backflow::test
