#include <backflow/io.h>
#include <backflow/onnx.h>

#include <algorithm>

#include "controlflow/lift.h"
#include "onnx/export/recurrent_passes.h"
#include "passes/passes.h"
#include "tests/recurrent/stacks.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

// The text of a net of primitives on x [?, ?, ?] and lengths, before and after a pass.
std::array<std::string, 2> around(bool (*pass)(Graph&, Types&), Net net, const Names& results) {
  for (Operator& op : net.operators) op.domain = "backflow";
  Lifted lifted(net, Names{"x", "lengths"}, results);
  Types types(lifted.graph, {Type::tensor(DType::kFloat32, {-1, -1, -1}), Type::tensor(DType::kInt64, {-1})});
  const std::string before = "\n" + to_string(lifted.graph);
  EXPECT_TRUE(pass(lifted.graph, types));
  verify(lifted.graph);
  remove_dead_code(lifted.graph);
  return {before, "\n" + to_string(lifted.graph)};
}

TEST(PackingPasses, PushPackingPastEachLayer) {
  const Arguments packed{{"cell", "gru"}, {"packed", 1}};
  Net net;
  net.add("Pack", {"x", "lengths"}, {"data", "sizes"});
  net.add("Recurrent", {"data", "w", "w", "b", "h", "sizes"}, {"left", "h1", "records1"}, packed);
  net.add("Recurrent", {"data", "w", "w", "b", "h1", "sizes"}, {"right", "h2", "records2"}, packed);
  net.add("Concat", {"left", "right"}, {"both"}, {{"axis", -1}});
  net.add("Recurrent", {"both", "w", "w", "b", "h", "sizes"}, {"y", "h3", "records3"}, packed);
  const auto [before, after] = around(onnx_export::push_packing_past_layers, net, {"y", "h3"});
  EXPECT_EQ(before, R"(
(%0, %1, %2, %3, %4) {
  %5, %6 = Pack(%0, %1)
  %7, %8, %9 = Recurrent(%5, %2, %2, %3, %4, %6) cell="gru" packed=1
  %10, %11, %12 = Recurrent(%5, %2, %2, %3, %8, %6) cell="gru" packed=1
  %13 = Concat(%7, %10) axis=-1
  %14, %15, %16 = Recurrent(%13, %2, %2, %3, %4, %6) cell="gru" packed=1
  yield %14, %15
}
)");
  EXPECT_EQ(after, R"(
(%0, %1, %2, %3, %4) {
  %5, %6, %7 = Recurrent(%0, %2, %2, %3, %4, %1) cell="gru"
  %8, %9, %10 = Recurrent(%0, %2, %2, %3, %6, %1) cell="gru"
  %11 = Concat(%5, %8) axis=2
  %12, %13, %14 = Recurrent(%11, %2, %2, %3, %4, %1) cell="gru"
  %15, %16 = Pack(%12, %1)
  yield %15, %13
}
)");
}

TEST(PackingPasses, RemoveAPackThatIsDirectlyUnpacked) {
  Net net;
  net.add("Recurrent", {"x", "w", "w", "b", "h", "lengths"}, {"y", "h", "records"}, {{"cell", "gru"}});
  net.add("Pack", {"y", "lengths"}, {"data", "sizes"});
  net.add("Unpack", {"data", "sizes"}, {"y", "again"});
  const auto [before, after] = around(onnx_export::remove_needless_packing, net, {"y"});
  EXPECT_EQ(before, R"(
(%0, %1, %2, %3, %4) {
  %5, %6, %7 = Recurrent(%0, %2, %2, %3, %4, %1) cell="gru"
  %8, %9 = Pack(%5, %1)
  %10, %11 = Unpack(%8, %9)
  yield %10
}
)");
  EXPECT_EQ(after, R"(
(%0, %1, %2, %3, %4) {
  %5, %6, %7 = Recurrent(%0, %2, %2, %3, %4, %1) cell="gru"
  %8 = Cast(%1) to="int64"
  %9 = Constant() value=int64[1] {0}
  %10 = ReduceMax(%8, %9) keep_dims=1
  %11 = Slice(%5, %9, %10, %9)
  yield %11
}
)");
}

TEST(PackingPasses, ReadTheFirstBatchSizeOffTheShapeAndLeaveItsIndexAlone) {
  Net net;
  net.add("Constant", {}, {"zero"}, {{"value", Tensor::scalar<int32_t>(0)}});
  net.add("Constant", {}, {"one"}, {{"value", Tensor::scalar<int32_t>(1)}});
  net.add("Pack", {"x", "lengths"}, {"data", "sizes"});
  net.add("Cast", {"sizes"}, {"narrow"}, {{"to", "int32"}});
  net.add("Gather", {"narrow", "zero"}, {"batch"});
  net.add("Range", {"zero", "batch", "one"}, {"range"});
  const auto [before, after] = around(onnx_export::remove_needless_packing, net, {"range"});
  EXPECT_EQ(before, R"(
(%0, %1) {
  %2 = Constant() value=int32[] {0}
  %3 = Constant() value=int32[] {1}
  %4, %5 = Pack(%0, %1)
  %6 = Cast(%5) to="int32"
  %7 = Gather(%6, %2)
  %8 = Range(%2, %7, %3)
  yield %8
}
)");
  EXPECT_EQ(after, R"(
(%0, %1) {
  %2 = Constant() value=int32[] {0}
  %3 = Constant() value=int32[] {1}
  %4 = Shape(%0)
  %5 = Extents(%4) axis=1
  %6 = Cast(%5) to="int32"
  %7 = Constant() value=int64[0] {}
  %8 = Reshape(%6, %7)
  %9 = Range(%2, %8, %3)
  yield %9
}
)");
}

int count_of(const Net& net, std::string_view type) {
  int count = 0;
  for (const Operator& op : net.operators) {
    count += op.type == type ? 1 : 0;
    for (const Argument& argument : op.arguments)
      count += argument.net() != nullptr ? count_of(*argument.net(), type) : 0;
  }
  return count;
}

class Exported : public testing::Test {
 protected:
  // Exports the net with the stack's parameters and a batch of 2, and reads it back. `inputs` gets a batch of 3.
  void round_trip(const Stack& stack, const Net& net, const Names& fetch, const TensorMap& more = {}) {
    ExportOptions options{.examples = stack.inputs(2), .fetch = fetch};
    inputs = stack.inputs(3);
    for (const auto& [name, tensor] : more) inputs[name] = options.examples[name] = tensor;
    for (const std::string& name : stack.parameters()) {
      options.examples.erase(name);
      options.parameters[name] = inputs[name];
    }
    export_onnx(net, path, options);
    imported = load_net(path);
  }

  void expect_same(const Net& net, const Names& fetch) {
    const TensorMap actual = interpreted(imported, inputs, fetch);
    for (const auto& [name, tensor] : interpreted(net, inputs, fetch))
      EXPECT_TRUE(is_close(actual.at(name), tensor)) << name;
  }

  Scratch scratch;
  std::string path = scratch.path("model.onnx");
  Net imported;
  TensorMap inputs;
};

TEST_F(Exported, EveryStackRunsAtAnotherBatchSize) {
  for (const Stack& stack : all_stacks()) {
    SCOPED_TRACE(stack.description());
    const Net net = stack.net();
    round_trip(stack, net, stack.outputs());
    EXPECT_EQ(count_of(imported, stack.is_elman() ? "RNN" : stack.cell), stack.layers * stack.directions);
    if (!stack.drops_out) {
      EXPECT_EQ(count_of(imported, "NonZero"), 0);  // It is what packing would need.
      expect_same(net, stack.outputs());
      continue;
    }
    // The draws differ, but the first layer comes before them.
    const TensorMap actual = interpreted(imported, inputs, {"y", "h"}), expected = interpreted(net, inputs, {"y", "h"});
    const auto first_layer = [&](const TensorMap& outputs) {
      return Tensor::wrap({stack.directions, 3, Stack::kHidden}, outputs.at("h").data<float>());
    };
    EXPECT_EQ(actual.at("y").shape(), expected.at("y").shape());
    EXPECT_TRUE(is_close(first_layer(actual), first_layer(expected)));
  }
}

TEST_F(Exported, GradientsGoByWayOfLoops) {
  for (const Stack& stack : {Stack{.cell = "LSTM", .feeding = Feeding::kWithLengths, .has_state = true},
                             Stack{.cell = "GRU", .directions = 2, .feeding = Feeding::kPacked, .has_state = true},
                             Stack{.cell = "tanh", .layers = 2, .has_state = true}}) {
    SCOPED_TRACE(stack.description());
    const Net net = differentiate(stack.net(), {.losses = {"y", "h"}, .wrt = {"x", "r0", "b0", "h0"}}).net;
    const Names fetch{"y", "x_grad", "r0_grad", "b0_grad", "h0_grad"};
    round_trip(stack, net, fetch);
    expect_same(net, fetch);
  }
}

TEST_F(Exported, WhatOnnxRuntimeLacksBecomesALoop) {
  const Stack stack{.cell = "LSTM", .directions = 2, .feeding = Feeding::kPacked};
  for (const DType dtype : {DType::kFloat64, DType::kFloat32}) {
    inputs = stack.inputs(3);
    for (auto& [name, tensor] : inputs) tensor = is_float(tensor.dtype()) ? tensor.cast(dtype) : tensor;
    ExportOptions options{.examples = inputs, .fetch = stack.outputs()};
    // In float32 it is the hidden size that is missing.
    if (dtype == DType::kFloat64) options.parameters = {{"r0", inputs["r0"]}, {"r1", inputs["r1"]}};
    for (const auto& parameter : options.parameters) options.examples.erase(parameter.first);
    export_onnx(stack.net(), path, options);
    imported = load_net(path);
    EXPECT_EQ(count_of(imported, "LSTM"), 0);
    expect_same(stack.net(), stack.outputs());
  }
}

TEST_F(Exported, APackedGruInAnIf) {
  const Stack stack{.cell = "GRU", .layers = 2, .feeding = Feeding::kPacked};
  const std::vector<Operator> ops = stack.net().operators;
  // The branch holds the layer, and perhaps the packing before it or the padding after it.
  for (const auto& [first, last] : {std::pair{0, 3}, {1, 3}, {1, 2}}) {
    Net net{.operators = {ops.begin(), ops.begin() + first}};
    net.add_if(
        "taken",
        [&, first = first, last = last](Net& branch) {
          branch.operators.assign(ops.begin() + first, ops.begin() + last);
        },
        [last = last](Net& branch) {
          last == 3 ? branch.add("Copy", {"x"}, {"y"}) : branch.add("Relu", {"data"}, {"data"});
        });
    net.operators.insert(net.operators.end(), ops.begin() + last, ops.end());
    round_trip(stack, net, {"y"}, {{"taken", Tensor::scalar(true)}});
    EXPECT_EQ(count_of(imported, "GRU"), 2);
    EXPECT_EQ(count_of(imported, "NonZero") == 0, last == 3);
    expect_same(net, {"y"});
    inputs["taken"] = Tensor::scalar(false);
    expect_same(net, {"y"});
  }
}

TEST_F(Exported, EveryUseOfBatchSizesAndOfPackedData) {
  const Stack stack{.cell = "GRU", .feeding = Feeding::kPackedSorted};
  const Net net = parse_net(R"(
    op { type: "PackPadded" input: ["x", "lengths"] output: ["data", "sizes"] }
    op { type: "GivenTensorInt64Fill" output: "zero" arg { name: "shape" } arg { name: "values" ints: 0 } }
    op { type: "Gather" input: ["sizes", "zero"] output: "batch" }
    op { type: "Range" input: ["zero", "batch"] output: "range" }
    op { type: "Slice" input: "sizes" output: "first" arg { name: "starts" ints: 0 } arg { name: "ends" ints: 1 } }
    op { type: "Cast" input: "first" output: "real" arg { name: "to" i: 1 } }
    op { type: "Slice" input: "sizes" output: "second" arg { name: "starts" ints: 1 } arg { name: "ends" ints: 2 } }
    op { type: "PadPacked" input: ["data", "sizes"] output: ["trimmed", "again"] }
    op { type: "PadPacked" input: ["data", "sizes"] output: "longer" arg { name: "total_length" i: 6 } }
    op { type: "Softmax" input: "data" output: "soft" }
    op { type: "PadPacked" input: ["soft", "sizes"] output: ["y", "counted"] arg { name: "total_length" i: 5 } })");
  for (const auto& [fetch, absent] :
       std::vector<std::pair<Names, const char*>>{{{"range", "real"}, "ReduceSum"},
                                                  {{"sizes", "second", "trimmed", "again", "longer"}, "NonZero"},
                                                  {{"data", "y", "counted"}, "Pack"}}) {
    round_trip(stack, net, fetch);
    EXPECT_EQ(count_of(imported, absent), 0) << absent;
    expect_same(net, fetch);
  }
  round_trip(stack, net, {"range"});
  EXPECT_EQ(interpreted(imported, inputs, {"range"}).at("range"), ints({0, 1, 2}));
}

}  // namespace
}  // namespace backflow::test
