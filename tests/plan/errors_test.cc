// An error has a kind and places, whichever way a net is run.
#include <backflow/io.h>
#include <backflow/limits.h>
#include <backflow/train.h>

#include "ops/primitives.h"
#include "passes/types.h"
#include "runtime/fail.h"
#include "tests/support/limits.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

Error error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return Error("");
}

// The Gather fails once i is 2.
constexpr const char* kFailsOnTheThirdIteration = R"(op { type: "While" name: "walk" input: "yes"
  arg { name: "loop_net" n {
    op { type: "If" input: "yes" scope: "Net/head" arg { name: "then_net" n {
      op { type: "Gather" input: ["table", "i"] output: "row" } } } }
    op { type: "Add" input: ["i", "one"] output: "i" } } } })";

TensorMap walk_inputs() {
  return {{"yes", Tensor::scalar(true)}, {"table", floats({2}, {1, 2})}, {"i", ints({0})}, {"one", ints({1})}};
}

TEST(Errors, ListTheirPlacesFromTheOutsideIn) {
  Net net = parse_net(kFailsOnTheThirdIteration);
  net.source = "walk.pbtxt";
  for (const auto run : {interpreted, compiled}) {
    const Error error = error_of([&] { run(net, walk_inputs(), {"row"}); });
    EXPECT_EQ(error.kind(), Error::Kind::kInvalid);
    std::vector<std::string> places;
    for (const auto& [file, type, name, scope, line, subnet, iteration] : error.places()) {
      places.push_back(fmt::format("{}|{}|{}|{}|{}|{}|{}", file, type, name, scope, line, subnet, iteration));
    }
    EXPECT_EQ(places, (std::vector<std::string>{"walk.pbtxt||||0||-1", "|While|walk||1|loop_net|2",
                                                "|If|yes|Net/head|3|then_net|-1", "|Gather|row||4||-1"}));
    const std::string way = R"(walk.pbtxt: While "walk" (iteration 2) > If on "yes" in "Net/head" (then) > )"
                            R"(Gather "row" (line 4): )";
    EXPECT_TRUE(std::string(error.what()).starts_with(way + error.cause() + "\n  input")) << error.what();
  }
}

TEST(Errors, KeepTheirKindOnTheWayOut) {
  const Net net = parse_net(kFailsOnTheThirdIteration);
  TensorMap without_table = walk_inputs();
  without_table.erase("table");
  for (const auto run : {interpreted, compiled}) {
    EXPECT_EQ(error_of([&] { run(net, without_table, {"row"}); }).kind(), Error::Kind::kUnset);
    const WithLimit limit(Limit::kLoopTrips, 1);
    const Error endless = error_of([&] { run(net, walk_inputs(), {"row"}); });
    EXPECT_EQ(endless.kind(), Error::Kind::kLimit);
    EXPECT_EQ(endless.places().at(0).name, "walk");
  }
  EXPECT_EQ(error_of([] { ints({1}).data<float>(); }).kind(), Error::Kind::kMisuse);
  EXPECT_EQ(Error("of the user's own").cause(), "of the user's own");
}

TEST(Errors, OfAFileHaveItAsTheirPlace) {
  const Scratch scratch;
  const std::string path = scratch.write("bad", "op { tpye: 1 }\n1,2,3\n");
  EXPECT_EQ(error_of([&] { load_net(path); }).places().at(0).file, path);
  EXPECT_EQ(error_of([&] { load_tensor(path); }).places().at(0).file, path);
}

TEST(Errors, OfTrainingAreToldByTheirKindAndNotByTheirWords) {
  const auto train_on = [](const Net& net, float x, bool per_example) {
    Workspace workspace;
    workspace.set("w", floats({1}, {1}));
    return error_of(
        [&] { train(net, workspace, {{"x", floats({1}, {x})}}, {.wrt = {"w"}, .per_example = per_example}); });
  };
  Net net;
  net.add("Div", {"w", "x"}, {"ratio"});
  net.add("SumElements", {"ratio"}, {"loss"});
  Net refusing = net;
  refusing.add("Constant", {}, {"no"}, {{"value", Tensor::scalar(false)}}).domain = "backflow";
  refusing.add("Require", {"loss", "no"}, {"loss"}, {{"message", "the loss is not finite: nan"}}).domain = "backflow";
  for (const bool per_example : {false, true}) {
    EXPECT_EQ(train_on(net, 0, per_example).kind(), Error::Kind::kNotFinite);
    const Error other = train_on(refusing, 1, per_example);
    EXPECT_EQ(other.kind(), Error::Kind::kInvalid);
    EXPECT_EQ(other.places().at(0).type, "Require");
  }
}

TEST(Errors, OfATypeRuleAreKeptIfItRefusesAndThrownIfItIsAtFault) {
  static constinit const Primitive picky{.name = "Picky", .infer = [](Inference&) { fail("it takes nothing"); }};
  // It forgets that a dimension may be unknown.
  static constinit const Primitive careless{.name = "Careless", .infer = [](Inference& node) { node.shape(0).size(); }};
  const std::vector<Type> given{Type::tensor(DType::kFloat32, {kUnknownDim})};
  Graph graph;
  const Value x = graph.add_argument(graph.top());
  const Node& refused = graph.add(picky, {x});
  EXPECT_STREQ(Types(graph, given).refusal(refused)->what(), "it takes nothing");
  graph.add(careless, {x});
  const Error bug = error_of([&] { const Types types(graph, given); });
  EXPECT_EQ(bug.kind(), Error::Kind::kInternal);
  EXPECT_NE(bug.cause().find("type rule of Careless"), std::string::npos);
}

}  // namespace
}  // namespace backflow::test
