// What a program does once with the weights that it never writes.
#include <algorithm>
#include <thread>

#include "runtime/buffer_pool.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

constexpr int64_t kDepth = 200, kColumns = 151;
constexpr int64_t kMatrixBytes = kDepth * kColumns * 4;

void apply(Net& net, const char* type, std::vector<std::string> in, const std::string& out, Arguments arguments = {}) {
  net.add(type, std::move(in), {out}, std::move(arguments)).domain = "backflow";
}

Net dense_layer(bool transposed = false, DType dtype = DType::kFloat32) {
  Net net;
  const Shape shape = transposed ? Shape{kColumns, kDepth} : Shape{kDepth, kColumns};
  net.initializers = {{"w", random_tensor(shape, 1).cast(dtype)}};
  apply(net, "MatMul", {"x", "w"}, "y", {{"transpose_b", transposed}});
  return net;
}

Tensor y_of(const Program& program, const TensorMap& inputs) {
  Workspace workspace;
  workspace.set(inputs);
  program.run(workspace);
  return workspace.tensor("y");
}

// The kernels of one run, each followed by a space.
std::string kernels_of(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch = {"y"}) {
  const ProgramProfile profile;
  compiled(net, inputs, fetch);
  std::string text;
  for (const ProgramProfile::Row& row : profile.rows()) text += row.kernel.substr(0, row.kernel.find(' ')) + " ";
  return text;
}

TEST(Prologue, WorkOnWeightsAloneIsNoStep) {
  Net net;
  net.initializers = {{"v", random_tensor({kColumns, kDepth}, 1)}, {"gain", random_tensor({kColumns, 1}, 2)}};
  apply(net, "Tanh", {"v"}, "w");
  apply(net, "Mul", {"w", "gain"}, "w");
  apply(net, "Transpose", {"w"}, "w");
  apply(net, "MatMul", {"x", "w"}, "y");
  const TensorMap inputs{{"x", random_tensor({20, kDepth}, 3)}};
  EXPECT_EQ(kernels_of(net, inputs), "Gemm ");
  EXPECT_TRUE(plan_agrees(net, inputs, {"y"}));
  EXPECT_TRUE(plan_agrees(net, inputs, {"y", "w", "v"}));
}

TEST(Prologue, APackedWeightTakesThePlaceOfThePlainOneInAllPlans) {
  for (const bool transposed : {false, true}) {
    const Net reference = dense_layer(transposed);
    const int64_t before = bytes_held();
    const Program program = compile(dense_layer(transposed), {.fetch = {"y"}});
    for (const int64_t rows : {1, 3, 7, 2}) {
      const TensorMap inputs{{"x", random_tensor({rows, kDepth}, rows)}};
      EXPECT_TRUE(is_close(y_of(program, inputs), interpreted(reference, inputs, {"y"}).at("y")));
      EXPECT_LT(bytes_held() - before, kMatrixBytes * 3 / 2);
    }
  }
}

// The shape of x decides the branch, so the first plan needs the weight only packed, and the second as it was.
TEST(Prologue, AWeightThatWasFreedComesBackBitForBit) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    for (const bool transposed : {false, true}) {
      const auto make = [&] {
        Net net = dense_layer(transposed, dtype);
        net.operators.clear();
        apply(net, "Shape", {"x"}, "dims");
        apply(net, "ReduceSum", {"dims"}, "sum");
        apply(net, "Constant", {}, "limit", {{"value", Tensor::scalar<int64_t>(kDepth + 5)}});
        apply(net, "Less", {"sum", "limit"}, "few");
        net.add_if(
            "few", [&](Net& then) { apply(then, "MatMul", {"x", "w"}, "y", {{"transpose_b", transposed}}); },
            [](Net& otherwise) { apply(otherwise, "Neg", {"w"}, "y"); });
        return net;
      };
      const Net reference = make();
      const Program program = compile(make(), {.fetch = {"y"}});
      const TensorMap few{{"x", random_tensor({4, kDepth}, 2).cast(dtype)}};
      const TensorMap many{{"x", random_tensor({9, kDepth}, 3).cast(dtype)}};
      const Tensor first = y_of(program, few);
      EXPECT_EQ(y_of(program, many), interpreted(reference, many, {"y"}).at("y"));
      EXPECT_EQ(y_of(program, few), first);
    }
  }
}

TEST(Prologue, AWeightMayBeReplacedBetweenRuns) {
  const Net reference = dense_layer();
  const Program alone = compile(dense_layer(), {.fetch = {"y"}}), sharing = compile(reference, {.fetch = {"y"}});
  for (const Program* program : {&alone, &sharing}) {
    Workspace workspace;
    TensorMap inputs{{"x", random_tensor({8, kDepth}, 2)}};
    const auto agrees = [&] {
      program->run(workspace);
      return is_close(workspace.tensor("y"), interpreted(reference, inputs, {"y"}).at("y"));
    };
    workspace.set(inputs);
    EXPECT_TRUE(agrees());
    workspace.set(reference.initializers);
    EXPECT_TRUE(agrees());
    for (const float value : {5.0F, -7.0F}) {
      inputs["w"] = workspace.tensor("w");
      inputs["w"].mutable_data<float>()[3] = value;
      workspace.set(inputs);
      EXPECT_TRUE(agrees());
    }
    inputs.erase("w");
    EXPECT_TRUE(is_close(y_of(*program, inputs), interpreted(reference, inputs, {"y"}).at("y")));
  }
}

TEST(Prologue, APlanForAReplacedWeightIsNotUsedWithoutIt) {
  const Program program = compile(dense_layer(), {.fetch = {"y"}});
  const TensorMap inputs{{"x", random_tensor({8, kDepth}, 2)}};
  y_of(program, {{"x", inputs.at("x")}, {"w", random_tensor({kDepth, kColumns}, 9)}});
  EXPECT_TRUE(is_close(y_of(program, inputs), interpreted(dense_layer(), inputs, {"y"}).at("y")));
}

TEST(Prologue, BorrowedMemoryIsReadInEveryRun) {
  std::vector<float> memory(kDepth * kColumns, 1);
  Net net = dense_layer();
  net.initializers["w"] = Tensor::wrap(Shape{kDepth, kColumns}, memory.data());
  const Program program = compile(net, {.fetch = {"y"}});
  const TensorMap inputs{{"x", Tensor::full(DType::kFloat32, {8, kDepth}, 1)}};
  EXPECT_EQ(y_of(program, inputs), Tensor::full(DType::kFloat32, {8, kColumns}, kDepth));
  std::ranges::fill(memory, 2);
  EXPECT_EQ(y_of(program, inputs), Tensor::full(DType::kFloat32, {8, kColumns}, 2 * kDepth));
}

TEST(Prologue, AWeightThatTheNetWritesIsReadAnew) {
  Net net = dense_layer();
  apply(net, "Add", {"w", "w"}, "w");
  const Program program = compile(net, {.fetch = {"y"}});
  Workspace ours, theirs;
  for (Workspace* workspace : {&ours, &theirs}) workspace->set("x", random_tensor({8, kDepth}, 2));
  for (int step = 0; step < 3; ++step) {
    program.run(ours);
    run(net, theirs);
    EXPECT_TRUE(is_close(ours.tensor("y"), theirs.tensor("y"), 1e-4));
  }
}

TEST(Prologue, WritingAResultLeavesTheProgramAsItWas) {
  Net net = dense_layer();
  net.operators.clear();
  apply(net, "Neg", {"w"}, "y");
  const Program program = compile(net, {.fetch = {"y"}});
  y_of(program, {}).mutable_data<float>()[0] = 99;
  EXPECT_EQ(y_of(program, {}), interpreted(net, {}, {"y"}).at("y"));
}

TEST(Prologue, WhatMayFailIsLeftToTheRun) {
  Net net;
  net.initializers = {{"table", random_tensor({100, 50}, 1)}, {"rows", Tensor::full(DType::kInt64, {80}, 100)}};
  net.add_if(
      "go", [](Net& then) { apply(then, "Gather", {"table", "rows"}, "y"); },
      [](Net& otherwise) { apply(otherwise, "Neg", {"table"}, "y"); });
  EXPECT_TRUE(plan_agrees(net, {{"go", Tensor::scalar(false)}}, {"y"}));
  EXPECT_THROW(compiled(net, {{"go", Tensor::scalar(true)}}, {"y"}), Error);
}

TEST(Prologue, ThreadsMayMakePlansAtOnce) {
  const Net reference = dense_layer();
  const Program program = compile(dense_layer(), {.fetch = {"y"}, .threads = 1});
  std::vector<std::jthread> threads;
  for (int64_t first = 1; first <= 3; ++first) {
    threads.emplace_back([&, first] {
      for (int64_t rows = first; rows < 6; ++rows) {
        const TensorMap inputs{{"x", random_tensor({rows, kDepth}, rows)}};
        EXPECT_TRUE(is_close(y_of(program, inputs), interpreted(reference, inputs, {"y"}).at("y")));
      }
    });
  }
}

void add_normalization(Net& net, const std::string& x, const std::string& y, int64_t channels, unsigned seed) {
  std::vector<std::string> inputs{x};
  for (const char* part : {"scale", "shift", "mean", "variance"}) {
    inputs.push_back(y + "." + part);
    net.initializers[inputs.back()] = random_tensor({channels}, ++seed, 0.5, 2);
  }
  net.add("SpatialBN", inputs, {y}, {{"is_test", 1}});
}

TEST(Prologue, AFilterThatTwoNormalisationsShareIsFoldedForEach) {
  Net net;
  net.initializers = {{"w", random_tensor({8, 4, 3, 3}, 1)}, {"b", random_tensor({8}, 2)}};
  apply(net, "Conv", {"x", "w"}, "left");
  apply(net, "Conv", {"z", "w", "b"}, "right");
  add_normalization(net, "left", "y", 8, 10);
  add_normalization(net, "right", "u", 8, 20);
  const TensorMap inputs{{"x", random_tensor({2, 4, 9, 9}, 3)}, {"z", random_tensor({2, 4, 9, 9}, 4)}};
  EXPECT_TRUE(plan_agrees(net, inputs, {"y", "u"}));
  const std::string kernels = kernels_of(net, inputs, {"y", "u"});
  for (const char* gone : {"Mul", "Sub", "Add"}) EXPECT_EQ(kernels.find(gone), std::string::npos) << kernels;

  // One result with two normalisations, or one that is wanted as it is, is not folded.
  EXPECT_TRUE(plan_agrees(net, inputs, {"y", "u", "left"}));
  add_normalization(net, "left", "v", 8, 30);
  EXPECT_TRUE(plan_agrees(net, inputs, {"y", "u", "v"}));
  TensorMap replaced = inputs;
  replaced["u.mean"] = random_tensor({8}, 5);
  EXPECT_TRUE(plan_agrees(net, replaced, {"u"}));
  EXPECT_TRUE(plan_agrees(differentiate(net, {.losses = {{"u"}}, .wrt = {"z"}}).net, inputs, {"z_grad"}));
}

// The result is square in its last three axes, so only the term's rank tells which it runs along.
TEST(Prologue, OnlyTermsForEachChannelAreFolded) {
  for (const Shape& shape :
       {Shape{6}, Shape{6, 1}, Shape{6, 1, 1}, Shape{1, 6, 1, 1}, Shape{6, 1, 1, 1}, Shape{1, 1, 6, 1, 1}}) {
    for (const char* type : {"Add", "Sub", "Mul", "Div"}) {
      for (const bool term_first : {false, true}) {
        Net net;
        net.initializers = {{"w", random_tensor({6, 2, 1, 1}, 1, 1, 2)}, {"t", random_tensor(shape, 2, 1, 2)}};
        apply(net, "Conv", {"x", "w"}, "h");
        apply(net, type, {term_first ? "t" : "h", term_first ? "h" : "t"}, "y");
        EXPECT_TRUE(plan_agrees(net, {{"x", random_tensor({6, 2, 6, 6}, 3, 1, 2)}}, {"y"})) << type << to_string(shape);
      }
    }
  }
}

TEST(Prologue, ALinearLayerTakesInItsNormalisation) {
  Net net;
  net.initializers = {{"w", random_tensor({kColumns, kDepth}, 1)}, {"b", random_tensor({kColumns}, 2)}};
  net.add("FC", {"x", "w", "b"}, {"h"});
  add_normalization(net, "h", "y", kColumns, 10);
  const TensorMap inputs{{"x", random_tensor({12, kDepth}, 3)}};
  EXPECT_TRUE(plan_agrees(net, inputs, {"y"}));
  EXPECT_EQ(kernels_of(net, inputs), "Gemm ");
}

}  // namespace
}  // namespace backflow::test
