#include <backflow/io.h>

#include "controlflow/lift.h"
#include "ops/primitives.h"
#include "passes/passes.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

// The primitives of each scope, in order.
std::map<std::string, std::string> by_scope(const Graph& graph) {
  std::map<std::string, std::string> nodes;
  for_each_node(graph.top(), [&](const Node& node) { nodes[node.scope->path()].append(node.primitive->name) += ' '; });
  return nodes;
}

Operator& add_onnx(Net& net, const char* type, std::vector<std::string> inputs, const char* output, const char* scope) {
  Operator& op = net.add(type, std::move(inputs), {output});
  op.domain = "onnx";
  op.version = 11;
  op.scope = scope;
  return op;
}

TEST(Scopes, AGuardRestoresTheScopeEvenAfterAnExceptionAndRefusesAnotherGraphs) {
  Graph graph;
  const Scope& features = graph.scopes().at("Net/Sequential[features]");
  const Graph::InScope outer(graph, features);
  EXPECT_TRUE(fails_with(
      [&] {
        const Graph::InScope inner(graph, graph.scopes().at(features, "Conv2d[0]"));
        throw Error(integers(graph, {1})->node->scope->path());
      },
      {"Net/Sequential[features]/Conv2d[0]"}));
  EXPECT_EQ(&graph.current_scope(), &features);
  EXPECT_EQ(graph.scopes().at("Net/Sequential[features]/Conv2d[0]").parent, &features);

  Graph other;
  EXPECT_TRUE(fails_with([&] { const Graph::InScope guard(other, features); }, {"another graph"}));
  EXPECT_EQ(&other.current_scope(), &other.scopes().root());
}

TEST(Scopes, ACopyOutlivesItsOriginal) {
  Net net;
  net.add_while("c", [](Net& body) { body.add("Sin", {"x"}, {"x"}).scope = "Net/Cell"; }).scope = "Net";
  auto original = std::make_unique<Lifted>(net, std::vector<std::string>(), std::vector<std::string>{"x"});
  const std::string text = to_string(original->graph);
  const Graph copy(original->graph);
  original.reset();
  verify(copy);
  EXPECT_EQ(to_string(copy), text);
  EXPECT_EQ(by_scope(copy).at("Net/Cell"), "Sin ");
  for_each_node(copy.top(), [&](const Node& node) { EXPECT_EQ(node.scope->trie, &copy.scopes()); });
}

TEST(Scopes, EveryNodeOfALoweringAndOfAPassHasTheScopeOfWhatItReplaces) {
  Net net;
  add_onnx(net, "LogSoftmax", {"x"}, "y", "Net/LogSoftmax[head]");
  Lifted lifted(net, {}, std::vector<std::string>{"y"});
  EXPECT_GT(lifted.graph.top().nodes.size(), 2U);
  EXPECT_EQ(by_scope(lifted.graph).size(), 1U);
  Types types(lifted.graph, {Type::tensor(DType::kFloat32, {2, 3, 4})});
  optimize(lifted.graph, types, verify);
  const std::map<std::string, std::string> scopes = by_scope(lifted.graph);
  ASSERT_EQ(scopes.size(), 1U);
  // The order of the constants is the compiler's.
  EXPECT_TRUE(std::ranges::is_permutation(scopes.at("Net/LogSoftmax[head]"),
                                          std::string_view("Constant Constant Reshape LogSoftmax Reshape ")));
}

TEST(Scopes, ALoweringThatPassesItsInputOnCreatesNothing) {
  Net net;
  add_onnx(net, "Conv", {"x", "w"}, "h", "Net/Conv2d[0]");
  add_onnx(net, "Dropout", {"h"}, "y", "Net/Dropout[1]");
  const Lifted lifted(net, {}, std::vector<std::string>{"y"});
  EXPECT_EQ(by_scope(lifted.graph), (std::map<std::string, std::string>{{"Net/Conv2d[0]", "Conv "}}));
}

TEST(Scopes, BackwardOperatorsCarryThemThroughSavingAndIntoErrors) {
  Net net;
  net.add_if("c", [](Net& branch) { branch.add("Sin", {"x"}, {"x"}).scope = "Net/Gate/Wave"; }).scope = "Net/Gate";
  net.add("Mul", {"x", "w"}, {"y"}).scope = "Net/Scale";
  const Net saved = parse_net(to_text(differentiate(net, {.losses = {"y"}, .wrt = {"x"}}).net));
  const auto nodes = by_scope(Lifted(saved, {}, std::vector<std::string>{"x_grad"}).graph);
  EXPECT_NE(nodes.at("Net/Gate/Wave").find("Cos Mul"), std::string::npos);
  EXPECT_NE(nodes.at("Net/Scale").find("SumTo"), std::string::npos);
  const TensorMap inputs{{"c", Tensor::scalar(true)}, {"x", floats({2}, {1, 2})}, {"w", floats({3}, {1, 2, 3})}};
  EXPECT_TRUE(fails_with([&] { compiled(saved, inputs, {"y"}); }, {R"(Mul "y" in "Net/Scale")"}));
}

}  // namespace
}  // namespace backflow::test
