// The kernels, on one thread and on all. "peak" is the share of what the same threads reach in a loop of nothing but
// multiply-adds. Eigen is as the project builds it, for the baseline instruction set.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <Eigen/Core>
#include <algorithm>
#include <chrono>
#include <ctime>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "kernels/conv.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/optimizers.h"
#include "kernels/pool.h"
#include "kernels/reduce.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#include "kernels/targets.h"
#include "kernels/transpose.h"
#include "kernels/work.h"
#include "ops/primitives.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/kernels_bench.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// Independent chains of multiply-adds. Returns how many floating-point operations it did.
double multiply_add_loop(float factor, float* sink) {
  constexpr int kChains = kHas32Registers ? 24 : 12, kTurns = 10000;
  Vector sums[kChains];
  BACKFLOW_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat(factor + static_cast<float>(i));
  for (int turn = 0; turn < kTurns; ++turn) {
    BACKFLOW_UNROLL
    for (Vector& sum : sums) sum = hn::MulAdd(sum, splat(factor), splat(factor));
  }
  Vector total = zero();
  BACKFLOW_UNROLL
  for (const Vector& sum : sums) total += sum;
  *sink = sum_lanes(total);
  return 2.0 * kLanes * kChains * kTurns;
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {
namespace {

HWY_EXPORT(multiply_add_loop);

using Clock = std::chrono::steady_clock;
using Action = std::function<void()>;

/// One thread is timed by its own clock, which stops while another program has the core.
double now() {
  timespec time{};
  clock_gettime(thread_count() == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

double seconds_of(const Action& action, int64_t calls = 1) {
  const double start = now();
  for (int64_t i = 0; i < calls; ++i) action();
  return (now() - start) / static_cast<double>(calls);
}

double peak_of_one_core() {
  static const double peak = [] {
    double best = 0, operations = 0;
    float sink = 0;
    for (int run = 0; run < 300; ++run) {
      const double seconds = seconds_of([&] { operations = HWY_DYNAMIC_DISPATCH(multiply_add_loop)(0.5f, &sink); });
      best = std::max(best, operations / seconds);
    }
    return best;
  }();
  return peak;
}

/// Three arrays of random floats, aligned as tensors are.
struct Arrays {
  Arrays(int64_t a_size, int64_t b_size, int64_t c_size) : a(fill(0, a_size)), b(fill(1, b_size)), c(fill(2, c_size)) {}

  float* fill(int which, int64_t size) {
    std::minstd_rand random(which + 1);
    float* data = memory[which].reserve(size);
    std::generate_n(data, size, [&] { return static_cast<float>(random() % 2001) * 1e-3f - 1; });
    return data;
  }

  Scratch<float> memory[3];
  float *a, *b, *c;
};

struct Sizes {
  int64_t a = 0, b = 0, c = 0;
};

/// Reports the best of many short runs as "best_us", which other programs on the machine disturb least.
void add(const std::string& name, double operations, Sizes sizes, const std::function<void(Arrays&)>& kernel,
         bool threaded = true) {
  const auto run = [=](benchmark::State& state) {
    const ThreadLimit limit(static_cast<int>(state.range(0)));
    Arrays arrays(sizes.a, sizes.b, sizes.c);
    const Action action = [&] { kernel(arrays); };
    action();
    const auto calls = static_cast<int64_t>(200e-6 / std::min(seconds_of(action), seconds_of(action))) + 1;
    double best = 1e9;
    while (state.KeepRunningBatch(calls)) best = std::min(best, seconds_of(action, calls));
    state.counters["best_us"] = best * 1e6;
    if (operations == 0) return;
    state.counters["GFLOP/s"] = operations / best * 1e-9;
    state.counters["peak"] = operations / best / peak_of_one_core() / thread_count();
  };
  auto* entry = benchmark::RegisterBenchmark(name.c_str(), run)->ArgName("threads")->UseRealTime()->Arg(1);
  if (threaded && thread_count() > 1) entry->Arg(thread_count());
}

void eigen_gemm(const Gemm& g, const Arrays& x) {
  using Matrix = Eigen::Map<Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;
  Matrix c(x.c, g.m, g.n);
  if (g.transpose_a) {
    c.noalias() = Matrix(x.a, g.k, g.m).transpose() * Matrix(x.b, g.k, g.n);
  } else if (g.transpose_b) {
    c.noalias() = Matrix(x.a, g.m, g.k) * Matrix(x.b, g.n, g.k).transpose();
  } else {
    c.noalias() = Matrix(x.a, g.m, g.k) * Matrix(x.b, g.k, g.n);
  }
}

/// The three products of a dense layer, and the first of them with its weights packed beforehand.
void add_dense(int64_t batch, int64_t outputs, int64_t inputs) {
  const double operations = 2.0 * static_cast<double>(batch * outputs * inputs);
  const std::pair<const char*, Gemm> products[] = {{"forward", {batch, outputs, inputs, false, true}},
                                                   {"input_gradient", {batch, inputs, outputs}},
                                                   {"update", {outputs, inputs, batch, true, false, -1e-6f}}};
  const auto name = [&](const char* kind, const char* role) {
    return fmt::format("{}/{}x{}x{}/{}", kind, batch, outputs, inputs, role);
  };
  const bool large = operations > 2e5;
  for (const auto& [role, product] : products) {
    const Gemm g = product;
    const Sizes sizes{g.m * g.k, g.k * g.n, g.m * g.n};
    add(
        name("gemm", role), operations, sizes,
        [g](Arrays& x) { gemm(g, {x.a, x.b, x.c, nullptr, g.transpose_a ? x.c : nullptr}); }, large);
    add(name("eigen", role), operations, sizes, [g](Arrays& x) { eigen_gemm(g, x); }, false);
  }
  const Gemm g = products[0].second;
  add(
      name("gemm", "packed"), operations, {g.m * g.k, packed_b_size(g), g.m * g.n},
      [g](Arrays& x) { gemm_packed(g, {x.a, x.b, x.c}); }, large);
}

WindowAxis axis(int64_t input, int64_t kernel, int64_t stride, int64_t pad) {
  return {input, (input + 2 * pad - kernel) / stride + 1, kernel, stride, 1, pad, pad};
}

void add_conv(int64_t batch, int64_t inputs, int64_t outputs, const WindowAxis& a, int64_t groups = 1) {
  const Conv c{batch, inputs, outputs, groups, a, a};
  const int64_t weights = outputs * inputs / groups * a.kernel * a.kernel;
  const Sizes sizes{batch * inputs * a.input * a.input, weights, batch * outputs * a.output * a.output};
  const double operations = 2.0 * static_cast<double>(batch * a.output * a.output * weights);
  const std::string name =
      fmt::format("conv/{}x{}x{}_to_{}_k{}_g{}/", batch, inputs, a.input, outputs, a.kernel, groups);
  add(name + "forward", operations, sizes, [c](Arrays& x) { conv_forward(c, x.a, x.b, x.b, x.c); });
  add(name + "input_gradient", operations, sizes, [c](Arrays& x) { conv_input_gradient(c, x.c, x.b, x.a); });
  add(name + "weight_gradient", operations, sizes, [c](Arrays& x) { conv_weight_gradient(c, x.a, x.c, x.b); });
}

void add_pool(int64_t planes, const WindowAxis& a) {
  const Pool p{planes, a, a};
  const Sizes sizes{planes * a.input * a.input, planes * a.output * a.output, planes * a.input * a.input};
  const std::string name = fmt::format("max_pool/{}x{}_k{}/", planes, a.input, a.kernel);
  add(name + "forward", 0, sizes, [p](Arrays& x) { max_pool(p, x.a, x.b); });
  add(name + "gradient", 0, sizes, [p](Arrays& x) { max_pool_gradient(p, x.a, x.b, x.c); });
}

VectorFunction on_floats(const Primitive& primitive) { return primitive.vector(DType::kFloat32, DType::kFloat32); }

void add_chain(const char* name, const std::vector<Instruction>& steps, bool row_broadcast = false) {
  const ElementwiseProgram program(std::array{DType::kFloat32, DType::kFloat32}, steps, {&steps.back().destination, 1});
  for (const int64_t rows : {1, 32, 4096}) {
    const int64_t shape[] = {rows, 32}, count = rows * 32;
    const std::array<Broadcast, 2> broadcasts{Broadcast(),
                                              Broadcast(std::span(shape).subspan(row_broadcast ? 1 : 0), shape)};
    add(
        fmt::format("elementwise/{}/{}", name, count), 0, {count, count, count},
        [=](Arrays& x) {
          const void* inputs[] = {x.a, x.b};
          void* const output = x.c;
          program.run(count, inputs, broadcasts.data(), &output);
        },
        count > 10000);
  }
}

/// Each call takes other rows, so that they come from memory as they do in training.
void add_bags(int64_t rows, int64_t width, int64_t bags, int64_t bag) {
  constexpr int64_t kBatches = 256;
  std::minstd_rand random(rows);
  std::vector<int64_t> ids(kBatches * bags * bag);
  for (int64_t& id : ids) id = static_cast<int64_t>(random() % rows);
  const auto next = [ids, count = bags * bag, turn = std::make_shared<int64_t>()] {
    return Indices(&ids[++*turn % kBatches * count], count);
  };
  const std::vector<int64_t> lengths(bags, bag);
  const Sizes sizes{rows * width, bags * width};
  add("rows/sum_bags", 0, sizes, [=](Arrays& x) { sum_bags(width, x.a, next(), {lengths.data(), bags}, x.b); });
  add("rows/scatter_add_bags", 0, sizes,
      [=](Arrays& x) { scatter_add_bags(width, 1e-3f, x.b, next(), {lengths.data(), bags}, x.a); });
}

/// The median cost of sharing two tasks of 10 us, beyond the time of one, after the threads were idle for a while.
void fork_and_join(benchmark::State& state) {
  const auto spin = [](int64_t microseconds) {
    const Clock::time_point end = Clock::now() + std::chrono::microseconds(microseconds);
    while (Clock::now() < end) benchmark::ClobberMemory();
  };
  std::vector<double> costs;
  while (state.KeepRunning()) {
    spin(state.range(0));
    costs.push_back(seconds_of([&] { parallel_for(2, [&](int64_t) { spin(10); }); }) * 1e6 - 10);
  }
  std::ranges::sort(costs);
  state.counters["best_us"] = costs.front();
  state.counters["median_us"] = costs[costs.size() / 2];
}

void add_all() {
  constexpr std::array<int64_t, 3> kLayers[] = {{1, 32, 32},      {8, 64, 64},     {16, 64, 64},   {64, 10, 128},
                                                {64, 128, 256},   {64, 256, 784},  {61, 251, 777}, {32, 512, 128},
                                                {1024, 512, 128}, {512, 512, 512}, {1, 1000, 2048}};
  for (const auto& [batch, outputs, inputs] : kLayers) add_dense(batch, outputs, inputs);

  add_conv(64, 1, 16, axis(28, 5, 1, 0));
  add_conv(64, 16, 32, axis(12, 5, 1, 0));
  add_conv(16, 32, 64, axis(14, 3, 1, 1));
  add_conv(1, 256, 256, axis(14, 3, 1, 1));
  add_conv(1, 256, 64, axis(56, 1, 1, 0));
  add_conv(1, 1024, 512, axis(7, 1, 1, 0));
  add_conv(8, 64, 64, axis(28, 3, 1, 1), 64);
  add_pool(1024, axis(24, 2, 2, 0));
  add_pool(2048, axis(8, 2, 2, 0));
  add_pool(64, axis(112, 3, 2, 1));

  add_chain("add", {{on_floats(kAdd), 2, {0, 1}}});
  add_chain("add_row", {{on_floats(kAdd), 2, {0, 1}}}, true);
  add_chain("exp", {{on_floats(kExp), 2}});
  add_chain("tanh", {{on_floats(kTanh), 2}});
  add_chain("sigmoid", {{on_floats(kSigmoid), 2}});
  add_chain("erf", {{on_floats(kErf), 2}});
  add_chain("blend", {{on_floats(kSub), 2, {1, 0}}, {on_floats(kMul), 2, {2, 1}}, {on_floats(kAdd), 2, {0, 2}}});

  constexpr int64_t kSize = 4096 * 64;
  add("softmax/4096x64", 0, {kSize, kSize}, [](Arrays& x) { softmax(4096, 64, 1, x.a, x.b); });
  add("softmax/64x10", 0, {kSize, kSize}, [](Arrays& x) { softmax(64, 10, 1, x.a, x.b); }, false);
  add("sum/1024", 0, {kSize, kSize}, [](Arrays& x) { sum_middle(1, 1024, 1, 1, x.a, x.b); }, false);
  add("sum/columns_1024x256", 0, {kSize, kSize}, [](Arrays& x) { sum_middle(1, 1024, 256, 1, x.a, x.b); });
  add("transpose/512x512", 0, {kSize, kSize}, [](Arrays& x) { transpose(1, 512, 512, x.a, x.b); });
  add("sgd/262144", 0, {kSize, kSize}, [](Arrays& x) { sgd_update(kSize, 1e-6f, x.a, x.b); });
  add_bags(200000, 32, 128, 20);
  benchmark::RegisterBenchmark("fork_and_join", fork_and_join)
      ->ArgName("idle_us")
      ->Arg(0)
      ->Arg(50)
      ->Arg(200)
      ->Arg(2000);
}

}  // namespace
}  // namespace backflow::kernels

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  benchmark::AddCustomContext("peak GFLOP/s of one core",
                              fmt::format("{:.1f}", backflow::kernels::peak_of_one_core() * 1e-9));
  backflow::kernels::add_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
#endif
