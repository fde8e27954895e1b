// No plain number and no argument is rounded to float32 on its way into a float64 program.
#include <backflow/io.h>
#include <backflow/onnx.h>
#include <backflow/train.h>

#include <cmath>

#include "tests/support/scratch.h"
#include "tests/trace/arrays.h"

namespace backflow::test {
namespace {

TEST(Precision, IsKeptEagerCompiledSavedAndExported) {
  const auto called = [](const char* type, const Argument& argument, const char* domain = "") -> Unary {
    return [=](const Array& x) { return call({.type = type, .arguments = {argument}, .domain = domain}, {x})[0]; };
  };
  const std::vector<std::pair<Unary, std::vector<double>>> cases{
      {[](const Array& x) { return where(x > 0, 0.1, 0.2) * x; }, {0.1, -0.2}},
      {[](const Array& x) { return cast(where(x > 0, 0.1, 0.2), x.dtype()); }, {0.1, 0.2}},
      {[](const Array& x) { return x * (1 - where(x > 0, 0.1, where(x < -5, 7, 0.2)) / 3); },
       {1 - 0.1 / 3, 0.2 / 3 - 1}},
      {[](const Array& x) { return x + (x > 0) * 0.1; }, {1.1, -1}},
      {[](const Array& x) { return x * exp(arange(x.size(0))); }, {1, -std::exp(1.0)}},
      {[](const Array& x) { return x * broadcast_to(0.1, {x.size(0)}); }, {0.1, -0.1}},
      {[](const Array& x) { return x * stack({0.1, 0.7}); }, {0.1, -0.7}},
      {called("Scale", {"scale", 0.1}), {0.1, -0.1}},
      {called("LeakyRelu", {"alpha", 0.1}, "onnx"), {1, -0.1}},
      {called("Clip", {"max", 1e-60}), {1e-60, -1}},
      // The two scales are the same float, which must not make them one operator.
      {[=](const Array& x) { return called("Scale", {"scale", 0.1})(x) - called("Scale", {"scale", 0.1F})(x); },
       {0.1 - 0.1F, 0.1F - 0.1}},
  };
  const Scratch scratch;
  const Array x = doubles({1, -1});
  for (const auto& [f, expected] : cases) {
    SCOPED_TRACE(testing::PrintToString(expected));
    EXPECT_TRUE(holds(f(x), expected, 1e-15));
    EXPECT_TRUE(holds(jit(f)(x), expected, 1e-15));
    const Net net = trace(f, Input{"x", DType::kFloat64, {-1}});
    save_net(net, scratch.path("net.pb"));
    export_onnx(net, scratch.path("net.onnx"));
    for (const Net& read :
         {parse_net(to_text(net)), load_net(scratch.path("net.pb")), load_net(scratch.path("net.onnx"))}) {
      EXPECT_TRUE(holds(compiled(read, {{"x", x.tensor()}}, read.outputs).at(read.outputs.at(0)), expected, 1e-15));
    }
  }
}

TEST(Precision, IsStillFloat32ByDefaultAndOnceItIsStated) {
  const Array chosen = where(doubles({1, -1}) > 0, 0.1, 0.2);
  EXPECT_EQ(chosen.tensor(), floats({2}, {0.1F, 0.2F}));
  expect_faults({{[&] { cast(chosen, DType::kFloat32) * scalar(1); }, "do not mix"},
                 {[&] { chosen* ones({2}) * scalar(1); }, "do not mix"}});
}

TEST(Precision, DoesNotReadWrappedMemoryAgain) {
  std::vector<int32_t> counts{1, 2};
  const Array tenths = Array(Tensor::wrap({2}, counts.data())) * 0.1;
  counts[0] = 7;
  EXPECT_TRUE(holds(tenths * scalar(1), {0.1, 0.2}, 1e-15));
}

TEST(Precision, OfAnArgumentYieldsToALaterValue) {
  Net net;
  Argument& scale = net.add("Scale", {"x"}, {"y"}, {{"scale", 0.1}}).arguments[0];
  EXPECT_EQ(std::get<float>(scale.value), 0.1F);
  std::string edited = to_text(net);
  edited.replace(edited.find("f: 0.1"), 6, "f: 0.5");
  scale.value = 0.5F;
  for (const Net& changed : {net, parse_net(edited)}) {
    EXPECT_EQ(interpreted(changed, {{"x", Tensor::scalar(1.0)}}, {"y"})["y"].item<double>(), 0.5);
  }
}

}  // namespace
}  // namespace backflow::test
