// Training sees through a Call what a parameter is used for.
#include <backflow/model.h>
#include <backflow/train.h>

#include "tests/support/nets.h"

namespace backflow::test {
namespace {

const TensorMap kNormParameters{{"scale", floats({1}, {1})},
                                {"bias", floats({1}, {0})},
                                {"mean", floats({1}, {1})},
                                {"variance", floats({1}, {4})},
                                {"w", floats({1}, {1})}};

TEST(NormsInACall, KeepTheirStatisticsOnlyWhileTheyAreTrained) {
  Net function{.inputs = {"a", "s", "b", "m", "v"}, .outputs = {"r", "m", "v"}};
  function.add("SpatialBN", function.inputs, {"r", "m", "v", "saved_mean", "saved_variance"},
               {{"is_test", 0}, {"momentum", 0.5}});
  Net net;
  net.add("Call", {"x", "scale", "bias", "mean", "variance"}, {"h", "mean", "variance"}, {{"net", function}});
  net.add("Mul", {"h", "w"}, {"y"}, {{"broadcast", 1}});
  net.add("SumSqrElements", {"y"}, {"loss"});
  for (const bool is_frozen : {true, false}) {
    Workspace workspace;
    workspace.set(kNormParameters);
    train(net, workspace, {{"x", floats({2, 1, 1, 1}, {2, 8})}}, {.wrt = {is_frozen ? "w" : "bias"}, .epochs = 1});
    // Half way from 1 to the batch's mean of 5.
    EXPECT_EQ(workspace.tensor("mean"), floats({1}, {is_frozen ? 1.0F : 3.0F}));
  }
}

TEST(NormsInACall, AndAfterOneHaveStatisticsThatAreNoWeights) {
  Net function{.inputs = {"a", "s", "b", "m", "v"}, .outputs = {"r", "copy", "v"}};
  function.add("Copy", {"m"}, {"copy"});
  function.add("Sin", {"a"}, {"r"});
  Net after;
  after.add("Call", {"x", "scale", "bias", "mean", "variance"}, {"h", "m2", "v2"}, {{"net", function}});
  after.add("SpatialBN", {"h", "scale", "bias", "m2", "v2"}, {"y"}, {{"is_test", 1}});
  Net inside;
  inside.operators = {after.operators[0]};
  inside.operators[0].subnet("net")->add("SpatialBN", function.inputs, {"r"}, {{"is_test", 1}});
  for (const Net& net : {after, inside}) {
    EXPECT_EQ(choose_parameters(net, kNormParameters, {}, {"w"}), (std::vector<std::string>{"bias", "scale"}));
  }
}

}  // namespace
}  // namespace backflow::test
