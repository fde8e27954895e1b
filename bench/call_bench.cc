// What a call of a compiled function costs on a few scalars, beside a run of the same net on a workspace.
#include <backflow/program.h>
#include <backflow/trace.h>
#include <benchmark/benchmark.h>

namespace backflow {
namespace {

Array formula(const Array& a, const Array& b, const Array& c) { return a * b + c; }

std::array<Array, 4> with_gradients(const Array& a, const Array& b, const Array& c) {
  const auto square = [](const std::array<Array, 3>& x) {
    return formula(x[0], x[1], x[2]) * formula(x[0], x[1], x[2]);
  };
  const auto [value, by] = value_and_grad(square)(std::array{a, b, c});
  return {value, by[0], by[1], by[2]};
}

// It leaves out what a caller would add: setting the inputs and finding the results.
template <class F>
void a_run(benchmark::State& state, F f) {
  const Net net = trace(f, Input{"a", DType::kFloat64}, Input{"b", DType::kFloat64}, Input{"c", DType::kFloat64});
  const Program program = compile(net, {.fetch = net.outputs});
  Workspace workspace;
  for (const std::string& name : net.inputs) workspace.set(name, Tensor::scalar(0.5));
  program.run(workspace);
  for ([[maybe_unused]] const auto iteration : state) program.run(workspace);
}

template <class F, class Argument>
void a_call(benchmark::State& state, F f, const Argument& x) {
  const auto compiled = jit(f);
  compiled(x, x, x);
  for ([[maybe_unused]] const auto iteration : state) {
    auto result = compiled(x, x, x);
    benchmark::DoNotOptimize(result);
  }
}

BENCHMARK_CAPTURE(a_run, one_result, formula);
BENCHMARK_CAPTURE(a_call, one_result_of_arrays, formula, Array(Tensor::scalar(0.5)));
BENCHMARK_CAPTURE(a_call, one_result_of_numbers, formula, 0.5);
BENCHMARK_CAPTURE(a_run, four_results, with_gradients);
BENCHMARK_CAPTURE(a_call, four_results_of_arrays, with_gradients, Array(Tensor::scalar(0.5)));
BENCHMARK_CAPTURE(a_call, four_results_of_numbers, with_gradients, 0.5);

}  // namespace
}  // namespace backflow

BENCHMARK_MAIN();
