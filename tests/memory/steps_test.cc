// What a large step keeps, and in which order it works.
#include <backflow/train.h>

#include <cmath>

#include "controlflow/dataflow.h"
#include "exec/first_state.h"
#include "runtime/buffer_pool.h"
#include "tests/memory/plans.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

TEST(Redo, ActivationsAndNormalisedInputsAreNotKept) {
  constexpr int kLayers = 8;
  Net net;
  TensorMap inputs{{"h0", random_tensor({4096, 16}, 1)}, {"scale", random_tensor({16}, 2)}};
  GradientOptions options{.losses = {"loss"}};
  std::vector<std::string> gradients, inner;
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto name = [&](const char* role, int step = 0) { return role + std::to_string(layer + step); };
    add(net, "LayerNorm", {name("h"), "scale"}, {name("n"), "mean", "factor"}, {{"epsilon", 1e-5}});
    add(net, "MatMul", {name("n"), name("u")}, {name("x")});
    add(net, "Affine", {name("x")}, {name("a")}, {{"scale", 1.7}});
    add(net, "Sigmoid", {name("a")}, {name("s")});
    add(net, "Mul", {name("x"), name("s")}, {name("y")});
    add(net, "MatMul", {name("y"), name("v")}, {name("h", 1)});
    inner.insert(inner.end(), {name("n"), name("s"), name("y")});
    for (const char* weight : {"u", "v"}) {
      inputs[name(weight)] = random_tensor({16, 16}, inputs.size());
      options.wrt.push_back(name(weight));
      gradients.push_back(name(weight) + "_grad");
    }
  }
  add(net, "ReduceMean", {"h" + std::to_string(kLayers)}, {"loss"});
  const Net training = differentiate(net, options).net;
  const auto tensor = static_cast<int64_t>(inputs["h0"].byte_size());
  EXPECT_LT(planned(training, inputs, gradients).peak, (3 * kLayers + 4) * tensor);  // All five would be kept.

  // What is fetched is kept.
  inner.insert(inner.end(), gradients.begin(), gradients.end());
  const TensorMap expected = compiled(training, inputs, inner);
  for (const auto& [name, actual] : compiled(training, inputs, gradients)) EXPECT_EQ(actual, expected.at(name)) << name;
}

TEST(Order, WhatFreesGoesFirstAndWhatOnlyTakesGoesLast) {
  constexpr int kParts = 10;
  Net net;
  const std::string shape = add_integers(net, {512, 512});
  std::vector<std::string> fetch;
  const auto name = [](const char* role, int part) { return role + std::to_string(part); };
  for (int part = 0; part < kParts; ++part) {
    add(net, "Affine", {"row"}, {"scaled"}, {{"scale", part + 2}});
    add(net, "Broadcast", {"scaled", shape}, {name("wide", part)});
  }
  for (int part = 0; part < kParts; ++part) add(net, "Softmax", {name("wide", part)}, {name("p", part)});
  for (int part = 0; part < kParts; ++part)
    add(net, "ReduceMax", {name("p", part)}, {fetch.emplace_back(name("top", part))});
  std::vector<float> row(512);
  row[3] = 1;
  const TensorMap inputs{{"row", floats({512}, row)}};
  EXPECT_LT(planned(net, inputs, fetch).peak, 3 << 20);
  const TensorMap tops = compiled(net, inputs, fetch);
  for (int part = 0; part < kParts; ++part) {
    const double expected = 1 / (1 + 511 * std::exp(-part - 2.0));
    EXPECT_TRUE(is_close(tops.at(name("top", part)), Tensor::full(DType::kFloat32, {}, expected)));
  }
}

// A large weight, a small one and a table.
Differentiated three_weights() {
  Net net;
  add(net, "Gather", {"table", "rows"}, {"x"});
  add(net, "MatMul", {"x", "w"}, {"y"});
  add(net, "Add", {"y", "b"}, {"y"});
  add(net, "Sin", {"y"}, {"y"});
  add(net, "ReduceSum", {"y"}, {"loss"});
  return differentiate(net, {.losses = {"loss"}, .wrt = {"w", "b", "table"}});
}

TensorMap three_weights_inputs() {
  return {{"table", random_tensor({5, 131}, 1)},
          {"w", random_tensor({131, 2011}, 2, -0.1, 0.1)},
          {"b", random_tensor({2011}, 3)},
          {"rows", ints({3, 1})}};
}

TEST(Clipping, IsDoneByTheUpdates) {
  const auto [net, gradients] = three_weights();
  const TensorMap inputs = three_weights_inputs();
  const std::vector<std::string> weights{"w", "b", "table"};
  for (const Net& step : {Sgd{.rate = 50}.apply(net, gradients, {.clip_norm = 1}),
                          Momentum{.rate = 50}.apply(net, gradients, {.clip_value = 0.3, .clip_norm = 2}),
                          AdamW{.rate = 0.1, .epsilon = 1}.apply(net, gradients, {.clip_norm = 1e6})}) {
    Planned plan = planned(step, inputs, weights);
    EXPECT_EQ(plan.steps["ClippedUpdate"], 2);
    const TensorMap expected = interpreted(step, inputs, weights);
    for (const auto& [name, actual] : compiled(step, inputs, weights))
      EXPECT_TRUE(is_close(actual, expected.at(name))) << name;
  }
}

TEST(FirstStep, TakesAllTheMemoryThatLaterOnesNeed) {
  const auto [net, gradients] = three_weights();
  const Program step = compile(Adam{}.apply(net, gradients), {.threads = 1});
  Workspace workspace;
  workspace.set(three_weights_inputs());
  step.run(workspace);
  const int64_t held = bytes_held();
  for (int i = 0; i < 2; ++i) step.run(workspace);
  EXPECT_LT(bytes_held() - held, 1 << 16);
  EXPECT_EQ(workspace.tensor("backflow/optimizer/step/b").item<int64_t>(), 3);
}

TEST(FirstStep, LeavesNoStateIfItFails) {
  const auto [net, gradients] = three_weights();
  const Program step = compile(Adam{}.apply(net, gradients), {.threads = 1});
  Workspace workspace;
  workspace.set(three_weights_inputs());
  workspace.set("rows", ints({3, 5}));
  const std::vector<std::string> names = workspace.names();
  EXPECT_TRUE(fails_with([&] { step.run(workspace); }, {"out of range"}));
  EXPECT_EQ(workspace.names(), names);
}

TEST(FirstStep, IsGivenZerosOnlyWhereTheyMeanTheSameAsNothing) {
  const auto is_due = [](const Net& net, const std::string& set_too) {
    const std::vector<std::string> stores = state_blobs(net);
    const Lifted lifted(net, {}, stores);
    const std::vector<int> uses = count_uses(lifted.graph);
    const Blob unset, set = Tensor::scalar(1.0F);
    std::vector<const Blob*> inputs;
    for (const Value input : lifted.graph.top().arguments) {
      const bool is_set = !input->name.starts_with("backflow/") || input->name == set_too;
      if (uses[input->id] > 0) inputs.push_back(is_set ? &set : &unset);
    }
    return FirstState(lifted.graph, stores).is_due(inputs);
  };
  auto [net, gradients] = three_weights();
  EXPECT_TRUE(is_due(Adam{}.apply(net, gradients), ""));
  EXPECT_FALSE(is_due(Adam{}.apply(net, gradients), "backflow/optimizer/mean/b"));
  add(net, "Neg", {"backflow/optimizer/mean/b"}, {"peek"});  // That must fail on a first step.
  EXPECT_FALSE(is_due(Adam{}.apply(net, gradients), ""));
}

}  // namespace
}  // namespace backflow::test
