// What a plan spends on an operator, a branch and a loop trip, on tensors too small for the arithmetic to matter.
#include <backflow/gradient.h>
#include <backflow/program.h>
#include <benchmark/benchmark.h>

namespace backflow {
namespace {

constexpr int kRepeats = 100;

void measure(benchmark::State& state, const Net& net, const std::string& fetch, int64_t units) {
  Workspace workspace;
  workspace.set("x", Tensor::full(DType::kFloat32, {1, 8}, 0.5));
  workspace.set("w", Tensor::full(DType::kFloat32, {8, 8}, 0.1));
  workspace.set("c", Tensor::scalar(true));
  workspace.set("trips", Tensor::scalar(static_cast<int32_t>(units)));
  const Program program = compile(net, {.fetch = {fetch}});
  program.run(workspace);
  for ([[maybe_unused]] const auto iteration : state) program.run(workspace);
  state.counters["each"] = {static_cast<double>(units),
                            benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

void step(Net& net) { net.add("MatMul", {"h", "w"}, {"h"}); }

Net started() {
  Net net;
  net.add("Copy", {"x"}, {"h"});
  return net;
}

Net counted_loop() {
  Net net = started();
  net.add("ConstantFill", {"trips"}, {"i"}, {{"value", 0}, {"dtype", 2}});
  net.add("ConstantFill", {"trips"}, {"one"}, {{"value", 1}, {"dtype", 2}});
  const auto body = [](Net& inner) {
    step(inner);
    inner.add("Tanh", {"h"}, {"h"});
    inner.add("Add", {"h", "x"}, {"h"});
    inner.add("Add", {"i", "one"}, {"i"});
  };
  net.add_while("go", [](Net& test) { test.add("LT", {"i", "trips"}, {"go"}); }, body);
  return net;
}

void an_operator(benchmark::State& state) {
  Net net = started();
  for (int i = 0; i < kRepeats; ++i) step(net);
  measure(state, net, "h", kRepeats);
}

void an_operator_in_a_branch(benchmark::State& state) {
  Net net = started();
  for (int i = 0; i < kRepeats; ++i) net.add_if("c", step);
  measure(state, net, "h", kRepeats);
}

void a_trip(benchmark::State& state) { measure(state, counted_loop(), "h", state.range()); }

void a_trip_and_its_reverse(benchmark::State& state) {
  const auto [net, gradients] = differentiate(counted_loop(), {.losses = {"h"}, .wrt = {"w"}});
  measure(state, net, gradients[0].name, state.range());
}

// Each run has another batch size than the one before, out of so many.
void changing_shapes(benchmark::State& state) {
  const auto [net, gradients] = differentiate(counted_loop(), {.losses = {"h"}, .wrt = {"w"}});
  const Program program = compile(net, {.fetch = {gradients[0].name}});
  Workspace workspace;
  workspace.set("w", Tensor::full(DType::kFloat32, {8, 8}, 0.1));
  workspace.set("trips", Tensor::scalar(10));
  int64_t turn = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    workspace.set("x", Tensor::full(DType::kFloat32, {1 + turn++ % state.range(), 8}, 0.5));
    program.run(workspace);
  }
}

BENCHMARK(an_operator);
BENCHMARK(an_operator_in_a_branch);
BENCHMARK(a_trip)->Arg(1'000);
BENCHMARK(a_trip_and_its_reverse)->RangeMultiplier(10)->Range(100, 100'000);
BENCHMARK(changing_shapes)->Arg(1)->Arg(16)->Arg(64);

}  // namespace
}  // namespace backflow

BENCHMARK_MAIN();
