// Each pass, before and after, in the graph's text form.
#include "passes/passes.h"

#include "controlflow/lift.h"
#include "exec/plan.h"
#include "passes/nhwc/passes.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

Type matrix(int64_t rows, int64_t columns) { return Type::tensor(DType::kFloat32, {rows, columns}); }
Type flag() { return Type::tensor(DType::kBool, {}); }

class Passes : public testing::Test {
 protected:
  void lift(const std::vector<std::string>& inputs, std::vector<Type> input_types,
            const std::vector<std::string>& results) {
    lifted.emplace(net, inputs, results);
    types.emplace(graph(), std::move(input_types));
  }
  Graph& graph() { return lifted->graph; }
  std::string text() {
    verify(graph());
    return "\n" + to_string(graph());
  }
  std::string live_text() {
    verify(graph());
    remove_dead_code(graph());
    return text();
  }

  Net net;
  std::optional<Lifted> lifted;
  std::optional<Types> types;
};

TEST_F(Passes, DeadCodeTakesBranchOutputsAndCarriesWithIt) {
  net.add_while("c", [](Net& body) {
    body.add("Sin", {"x"}, {"x"});
    body.add("Cos", {"y"}, {"y"});
  });
  net.add("Neg", {"y"}, {"unused"}).domain = "backflow";
  lift({"c", "x", "y"}, {}, {"x"});
  EXPECT_NE(text().find("Cos"), std::string::npos);
  EXPECT_EQ(live_text(), R"(
(%0, %1, %2) {
  %3 = Loop(%1) (%4) {
    yield %0, %4
  } (%5) {
    %6 = Sin(%5)
    yield %6
  }
  yield %3
}
)");
}

TEST_F(Passes, CommonSubexpressionsMergeIntoBranchesButNotOutOfThem) {
  net.add("Sin", {"x"}, {"a"});
  net.add_if("c", [](Net& branch) {
    branch.add("Sin", {"x"}, {"b"});
    branch.add("Cos", {"b"}, {"a"});
  });
  net.add("Sin", {"x"}, {"d"});
  net.add("Cos", {"d"}, {"d"});
  lift({"c", "x"}, {}, {"a", "d"});
  merge_common_subexpressions(graph());
  EXPECT_EQ(text(), R"(
(%0, %1) {
  %2 = Sin(%1)
  %3 = If(%0) () {
    %4 = Cos(%2)
    yield %4
  } () {
    yield %2
  }
  %5 = Cos(%2)
  yield %3, %5
}
)");
}

TEST_F(Passes, SimplifyFoldsShapesAndDecidedBranches) {
  net.add("Size", {"x"}, {"size"});
  net.add("GivenTensorInt64Fill", {}, {"limit"}, {{"shape", {1}}, {"values", {5}}});
  net.add("GT", {"size", "limit"}, {"is_large"});
  net.add_if(
      "is_large", [](Net& branch) { branch.add("Flatten", {"x"}, {"y"}); },
      [](Net& branch) { branch.add("Cos", {"x"}, {"y"}); });
  net.add("Sin", {"y"}, {"y"});
  lift({"x"}, {matrix(2, 3)}, {"y"});
  EXPECT_NE(text().find("If"), std::string::npos);
  simplify(graph(), *types);
  EXPECT_EQ(live_text(), "\n(%0) {\n  %1 = Sin(%0)\n  yield %1\n}\n");
}

TEST_F(Passes, ATapeLosesTheFieldsThatNobodyReads) {
  net.add("NewTape", {}, {"tape"});
  net.add("Push", {"tape", "x", "y"}, {"tape"});
  net.add("Pop", {"tape"}, {"tape", "a", "b"});
  for (Operator& op : net.operators) op.domain = "backflow";
  lift({"x", "y"}, {}, {"b"});
  EXPECT_TRUE(remove_dead_fields(graph()));
  EXPECT_EQ(text(), "\n(%0, %1) {\n  %2 = NewTape()\n  %3 = Push(%2, %1)\n  %4, %5 = Pop(%3)\n  yield %5\n}\n");

  lift({"x", "y"}, {}, {"b", "tape"});
  EXPECT_FALSE(remove_dead_fields(graph()));
}

TEST_F(Passes, AProductTakesInWhatFollowsItUnlessOthersReadIt) {
  net.add("FC", {"x", "w", "b"}, {"y"});
  net.add("Add", {"y", "x"}, {"sum"});
  net.add("Tanh", {"sum"}, {"z"});
  const std::vector<Type> input_types{matrix(2, 3), matrix(3, 3), Type::tensor(DType::kFloat32, {3})};
  lift({"x", "w", "b"}, input_types, {"z"});
  fuse_products(graph(), *types);
  EXPECT_EQ(
      live_text(),
      "\n(%0, %1, %2) {\n  %3 = Gemm(%0, %1, %2, %0) transpose_b=1 bias=1 addend=1 activation=2\n  yield %3\n}\n");

  lift({"x", "w", "b"}, input_types, {"z", "sum"});
  fuse_products(graph(), *types);
  EXPECT_NE(live_text().find("Tanh"), std::string::npos);
}

TEST_F(Passes, AProductTakesInAnActivationThroughAReshape) {
  net.add("FC", {"x", "w", "b"}, {"y"}, {{"axis", 2}});
  net.add("Relu", {"y"}, {"y"});
  lift({"x", "w", "b"}, {Type::tensor(DType::kFloat32, {4, 2, 3}), matrix(5, 3), Type::tensor(DType::kFloat32, {5})},
       {"y"});
  fuse_products(graph(), *types);
  EXPECT_NE(live_text().find("bias=1 activation=1"), std::string::npos);
}

TEST_F(Passes, APoolsGradientTakesInARelu) {
  net.add("Conv", {"x", "w"}, {"y"});
  net.add("Relu", {"y"}, {"y"});
  net.add("MaxPoolGradient", {"g", "y"}, {"dy"}, {{"kernel", {2}}});
  net.add("ReluGradient", {"dy", "y"}, {"dy"});
  for (Operator& op : net.operators) op.domain = "backflow";
  const auto line = [](int64_t length) { return Type::tensor(DType::kFloat32, {1, 1, length}); };
  lift({"x", "w", "g"}, {line(5), line(2), line(3)}, {"dy"});
  fuse_convolutions(graph(), *types);
  const std::string fused = live_text();
  EXPECT_NE(fused.find("%5 = MaxPoolReluGradient(%2, %4)"), std::string::npos) << fused;

  // y is 3, 0, 0, 1, so the middle window has no positive element.
  const TensorMap inputs{{"x", floats({1, 1, 5}, {1, 2, -3, 1, 0})},
                         {"w", floats({1, 1, 2}, {1, 1})},
                         {"g", floats({1, 1, 3}, {1, 2, 4})}};
  EXPECT_EQ(compiled(net, inputs, {"dy"})["dy"], floats({1, 1, 4}, {1, 0, 0, 4}));

  // With three spatial axes there is no fast kernel.
  net.operators[2].arguments = {{"kernel", {1, 1, 2}}};
  TensorMap volumes;
  for (const auto& [name, tensor] : inputs) volumes[name] = tensor.reshaped({1, 1, 1, 1, tensor.size()});
  EXPECT_EQ(compiled(net, volumes, {"dy"})["dy"], floats({1, 1, 1, 1, 4}, {1, 0, 0, 4}));
}

TEST_F(Passes, OnlyAPrimitiveThatBroadcastsTakesInABroadcast) {
  net.add("Shape", {"x"}, {"shape"});
  net.add("Broadcast", {"row", "shape"}, {"rows"});
  net.add("Max", {"x", "rows"}, {"larger"});
  net.add("TanhGradient", {"x", "rows"}, {"same_shapes"});
  net.add("Mod", {"x", "rows"}, {"rest"});
  for (Operator& op : net.operators) op.domain = "backflow";
  for (const std::string result : {"larger", "same_shapes", "rest"}) {
    lift({"x", "row"}, {matrix(2, 3), matrix(1, 3)}, {result});
    simplify(graph(), *types);
    EXPECT_EQ(live_text().find("Broadcast") == std::string::npos, result != "same_shapes") << text();
  }
}

TEST_F(Passes, OnlyWhatCannotFailLeavesALoop) {
  net.add_while("c", [](Net& body) {
    body.add("Sin", {"w"}, {"safe"});
    body.add("Gather", {"safe", "rows"}, {"checked"});
    body.add("Add", {"x", "checked"}, {"x"});
  });
  lift({"c", "x", "w", "rows"}, {flag(), matrix(2, 3), matrix(4, 3), Type::tensor(DType::kInt32, {2})}, {"x"});
  EXPECT_GT(text().find("Sin"), text().find("Loop"));
  hoist_invariants(graph(), *types);
  EXPECT_LT(text().find("Sin"), text().find("Loop"));
  EXPECT_GT(text().find("Gather"), text().find("Loop"));
}

TEST_F(Passes, AChainEndsWhereSomethingElseReadsIt) {
  net.add("Sin", {"x"}, {"a"});
  net.add("Mul", {"a", "x"}, {"b"});
  net.add("MatMul", {"b", "b"}, {"c"});
  net.add("Add", {"c", "a"}, {"d"});
  lift({"x"}, {matrix(3, 3)}, {"d"});
  simplify(graph(), *types);
  remove_dead_code(graph());
  types->infer_all();
  fuse_elementwise(graph(), *types);
  EXPECT_EQ(text(), R"(
(%0) {
  %1, %2 = FusedChain(%0) () {
    %3 = Sin(%0)
    %4 = Mul(%3, %0)
    yield %3, %4
  }
  %5 = MatMul(%2, %2)
  %6 = Add(%5, %1)
  yield %6
}
)");
}

TEST_F(Passes, TheVerifierRefusesAValueFromAClosedRegion) {
  net.add_if("c", [](Net& branch) { branch.add("Sin", {"x"}, {"x"}); });
  lift({"c", "x"}, {}, {"x"});
  graph().top().results[0] = graph().top().nodes[0]->regions[0]->results[0];
  EXPECT_TRUE(fails_with([&] { verify(graph()); }, {"not defined"}));
}

// A step of SGD on `w`. Checks it against the interpreter, and returns the plan's graph.
std::string planned_step(const Net& forward, TensorMap inputs) {
  auto [net, gradients] = differentiate(forward, {.losses = {"h"}, .wrt = {"w"}});
  net.add("SgdUpdate", {"w", gradients[0].name, "rate"}, {"w"}).domain = "backflow";
  inputs["rate"] = Tensor::scalar(0.1F);
  EXPECT_TRUE(plan_agrees(net, inputs, {"w", "h"}));
  PlanSource source{.net = net, .stores = {"w"}};
  std::vector<Type> types;
  for (const auto& [name, tensor] : inputs) {
    source.inputs.push_back(name);
    types.push_back(Type::of(tensor));
  }
  return to_string(Plan(source, types, verify).graph());
}

void three_trips(Net& net, const Net::Body& body) {
  net.add("ConstantFill", {}, {"i"}, {{"value", 0}, {"dtype", 10}});
  net.add("ConstantFill", {}, {"three"}, {{"value", 3}, {"dtype", 10}});
  net.add_while(
      "go", [](Net& test) { test.add("LT", {"i", "three"}, {"go"}); },
      [&](Net& inner) {
        body(inner);
        inner.add("Increment", {"i"}, {"i"}).domain = "backflow";
      });
}

TEST(Updates, ALoopsWeightGradientIsOneProductInsideTheStep) {
  Net net;
  three_trips(net, [](Net& body) {
    body.add("MatMul", {"h", "w"}, {"h"});
    body.add("Tanh", {"h"}, {"h"});
  });
  const std::string text = planned_step(net, {{"h", random_tensor({3, 9}, 1)}, {"w", random_tensor({9, 9}, 2)}});
  for (const char* node : {"PackMatrix", "StackRecords", "ProductStep"})
    EXPECT_NE(text.find(node), std::string::npos) << text;
}

TEST(Updates, ABiasSumsTheRowsThatItsWeightStacks) {
  Net net;
  three_trips(net, [](Net& body) {
    body.add("FC", {"h", "w", "b"}, {"h"});
    body.add("Tanh", {"h"}, {"h"});
  });
  const Net training = differentiate(net, {.losses = {"h"}, .wrt = {"b", "w"}}).net;
  const TensorMap inputs{
      {"b", random_tensor({32}, 1)}, {"h", random_tensor({3, 32}, 2)}, {"w", random_tensor({32, 32}, 3, -0.2, 0.2)}};
  EXPECT_TRUE(plan_agrees(training, inputs, {"b_grad", "w_grad"}));
  const PlanSource source{.net = training, .inputs = {"b", "h", "w"}, .stores = {"b_grad", "w_grad"}};
  const std::string text =
      to_string(Plan(source, {Type::of(inputs.at("b")), matrix(3, 32), matrix(32, 32)}, verify).graph());
  EXPECT_NE(text.find("StackRecords"), std::string::npos) << text;
  EXPECT_EQ(text.find("StackRecords"), text.rfind("StackRecords")) << text;
}

TEST(Slices, TheirGradientsAreAddedInPlace) {
  const auto take = [](Net& net, const std::string& start, const std::string& end, const std::string& axis,
                       const std::string& step) {
    net.add("Slice", {"w", start, end, axis, step}, {"part"}).domain = "backflow";
    net.add("Sin", {"part"}, {"part"});
    net.add("SumElements", {"part"}, {"sum"});
    net.add("Add", {"h", "sum"}, {"h"});
    net.add("Sin", {"h"}, {"h"});
  };
  Net net;
  take(net, "0", "2", "0", "1");
  take(net, "4", "0", "1", "-2");
  take(net, "2", "2", "1", "1");
  net.add_if("c", [&](Net& branch) { take(branch, "1", "4", "1", "1"); });
  net.add("Copy", {"0"}, {"start"});
  three_trips(net, [&](Net& body) {
    body.add("Add", {"start", "2"}, {"end"});
    take(body, "start", "end", "0", "1");
    body.add("Add", {"start", "1"}, {"start"});
  });
  const Net training = differentiate(net, {.losses = {"h"}, .wrt = {"w"}}).net;
  TensorMap inputs{{"h", Tensor::scalar(1e-3F)}, {"w", random_tensor({4, 5}, 1)}};
  for (const int64_t number : {-2, 0, 1, 2, 4}) inputs[std::to_string(number)] = ints({number});
  for (const bool taken : {false, true}) {
    inputs["c"] = Tensor::scalar(taken);
    EXPECT_TRUE(plan_agrees(training, inputs, {"w_grad"}));
  }
  PlanSource source{.net = training, .stores = {"w_grad"}};
  std::vector<Type> types;
  for (const auto& [name, tensor] : inputs) {
    source.inputs.push_back(name);
    types.push_back(Type::of(tensor));
  }
  const std::string text = to_string(Plan(source, types, verify).graph());
  EXPECT_EQ(text.find("Unslice"), text.rfind("Unslice")) << "only the branch's has nothing to add to\n" << text;
}

TEST(Updates, ATableIsUpdatedSparselyFromBranchesAndLoops) {
  const auto look_up = [](Net& net) {
    net.add("Gather", {"w", "rows"}, {"found"});
    net.add("Mul", {"h", "found"}, {"h"});
  };
  Net net;
  look_up(net);
  net.add_if("c", look_up);
  three_trips(net, look_up);
  for (const bool taken : {false, true}) {
    const std::string text = planned_step(net, {{"h", random_tensor({3, 5}, 1)},
                                                {"w", random_tensor({50, 5}, 2)},
                                                {"rows", ints({7, -1, 7})},
                                                {"c", Tensor::scalar(taken)}});
    EXPECT_NE(text.find("SparseStep"), std::string::npos) << text;
    for (const char* dense : {"ScatterAdd", "GradientOf", "DenseStep"})
      EXPECT_EQ(text.find(dense), std::string::npos) << text;
  }
}

}  // namespace
}  // namespace backflow::test
