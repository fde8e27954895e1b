// Graphs that no net lifts to, written as nets.
#include "controlflow/writer.h"

#include "ops/primitives.h"
#include "ops/regions.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

std::vector<double> results_of(const Graph& graph, const TensorMap& inputs) {
  verify(graph);
  const Net net = to_net(graph);
  const TensorMap blobs = interpreted(net, inputs, net.outputs);
  std::vector<double> results;
  results.reserve(net.outputs.size());
  for (const std::string& name : net.outputs) results.push_back(blobs.at(name).item<double>());
  return results;
}

Value named_argument(Graph& graph, std::string_view name) {
  const Value argument = graph.add_argument(graph.top());
  argument->name = name;
  return argument;
}

TEST(Writer, ChangesAllCarriesAtOnce) {
  Graph graph;
  const Value a = named_argument(graph, "_t0"), b = named_argument(graph, "b");
  // Fibonacci, with a third carry that takes the first one's old value.
  const ValueList last = add_loop(
      {a, b, a}, [](ValueList now) { return less(now[1], scalar_like(now[1], 10)); },
      [](ValueList now) { return std::vector{now[1], now[0] + now[1], now[0]}; });
  graph.top().results.assign(last.begin(), last.end());
  graph.top().results.push_back(a);
  EXPECT_EQ(results_of(graph, {{"_t0", floats({}, {1})}, {"b", floats({}, {1})}}), (std::vector<double>{8, 13, 5, 1}));
}

TEST(Writer, TestsACarryAsItWasBeforeTheHead) {
  Graph graph;
  const Value go = named_argument(graph, "go"), count = named_argument(graph, "count");
  Node& loop = graph.add(kLoop, {go, count}, {}, 2);
  add_region(loop, 2, [](ValueList now) { return std::vector{now[0], emit(kNot, {now[0]}), now[1]}; });
  add_region(loop, 2, [](ValueList now) { return std::vector{now[0], now[1] + 1.0}; });
  graph.top().results.push_back(loop.outputs[1]);
  EXPECT_EQ(results_of(graph, {{"go", Tensor::scalar(true)}, {"count", floats({}, {0})}}), std::vector<double>{1});
}

TEST(Writer, LetsABranchGiveOneValueTwiceOrAnOuterOne) {
  Graph graph;
  const Value yes = named_argument(graph, "yes"), x = named_argument(graph, "x");
  const ValueList merged = add_if(yes, [&](bool side) { return side ? std::vector(2, x * x) : std::vector{x, -x}; });
  graph.top().results.assign(merged.begin(), merged.end());
  EXPECT_EQ(results_of(graph, {{"yes", Tensor::scalar(true)}, {"x", floats({}, {3})}}), (std::vector<double>{9, 9}));
  EXPECT_EQ(results_of(graph, {{"yes", Tensor::scalar(false)}, {"x", floats({}, {3})}}), (std::vector<double>{3, -3}));
}

}  // namespace
}  // namespace backflow::test
