// Wherever work can take long, it looks at the flag.
#include <backflow/io.h>
#include <backflow/limits.h>

#include "controlflow/interpreter.h"
#include "exec/plan.h"
#include "kernels/conv.h"
#include "kernels/gemm.h"
#include "kernels/pool.h"
#include "runtime/parallel.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

class Cancellation : public testing::Test {
 protected:
  std::atomic<bool> flag = false;
  CancelWhen guard{flag};
};

TEST_F(Cancellation, StopsReadingDifferentiatingAndPlanning) {
  const std::string text = R"(op { type: "Sin" input: "x" output: "y" })";
  const PlanSource source{.net = parse_net(text), .inputs = {"x"}, .stores = {"y"}};
  flag = true;
  EXPECT_THROW(parse_net(text), Cancelled);
  EXPECT_THROW(differentiate(source.net, {.losses = {"y"}, .wrt = {"x"}}), Cancelled);
  EXPECT_THROW(Plan(source, {}), Cancelled);
}

TEST_F(Cancellation, StopsInsideAReferenceKernel) {
  const ThreadLimit alone(1);  // A share of this work would end before its first look.
  for (const std::string type : {"Sin", "Transpose", "MatMul"}) {
    flag = false;
    Net net;
    net.add(type, std::vector<std::string>(type == "MatMul" ? 2 : 1, "x"), {"y"}).domain = "backflow";
    Workspace workspace;
    workspace.set("x", Tensor::zeros(DType::kFloat32, {300, 300}));
    const auto cancel = [&](const Operator&, const TensorMap&) { flag = true; };
    EXPECT_THROW(interpret(net, workspace, {.before_operator = cancel}), Cancelled) << type;
  }
}

TEST_F(Cancellation, StopsInsideAFastKernel) {
  const std::vector<float> in(1 << 16);
  std::vector<float> out(in.size());
  const kernels::WindowAxis axis{.input = 8, .output = 6, .kernel = 3};
  flag = true;
  EXPECT_THROW(kernels::gemm({.m = 8, .n = 8, .k = 4096}, {in.data(), in.data(), out.data()}), Cancelled);
  EXPECT_THROW(kernels::gemm({.m = 1, .n = 8, .k = 4096, .transpose_b = true}, {in.data(), in.data(), out.data()}),
               Cancelled);
  for (const int64_t groups : {1, 16}) {
    EXPECT_THROW(kernels::conv_forward({1, 16, 16, groups, axis, axis}, in.data(), in.data(), nullptr, out.data()),
                 Cancelled);
  }
  EXPECT_THROW(kernels::max_pool({4, axis, axis}, in.data(), out.data()), Cancelled);
}

}  // namespace
}  // namespace backflow::test
