// Gradient generation, from a thousand to a million operators, with building and disambiguation timed apart.
#include <backflow/gradient.h>
#include <benchmark/benchmark.h>
#include <malloc.h>

#include <chrono>
#include <fstream>

#include "gradient/builder.h"
#include "runtime/walk.h"

namespace backflow {
namespace {

// Each net reads x and w, and writes loss.
class NetMaker {
 public:
  Net chain(int64_t size) { return finish(stretch(net_, "x", size)); }

  Net fan_out(int64_t size) {
    std::vector<std::string> terms{"x"};
    for (int64_t i = 0; i < size; ++i) net_.add("Sin", {"w"}, {terms.emplace_back(name())});
    net_.add("Sum", std::move(terms), {"total"});
    return finish("total");
  }

  Net ifs(int64_t size) {
    std::string last = "x";
    for (int64_t i = 0; i < size / 11; ++i) {
      const std::string result = name();
      const auto branch = [&](Net& net) { net.add("Copy", {stretch(net, last, 4)}, {result}); };
      net_.add_if("c", branch, branch);
      last = result;
    }
    return finish(last);
  }

  Net loops(int64_t size) {
    net_.add("Copy", {"x"}, {"h"});
    for (int64_t i = 0; i < size / 8; ++i) {
      net_.add_while("c", test, [&](Net& body) { body.add("Tanh", {stretch(body, "h", 4)}, {"h"}); });
    }
    return finish("h");
  }

  // Ifs and Whiles in turn, with the operators spread evenly over the levels.
  Net nest(int64_t size, int64_t depth) {
    net_.add("Copy", {"x"}, {"h"});
    descend(net_, size / depth, depth);
    return finish("h");
  }

 private:
  static void test(Net& net) {
    net.add("SumElements", {"h"}, {"size"});
    net.add("LT", {"size", "limit"}, {"c"});
  }

  void descend(Net& net, int64_t length, int64_t depth) {
    if (depth == 0) return;
    const auto body = [&](Net& inner) {
      inner.add("Tanh", {stretch(inner, "h", length - 2)}, {"h"});
      descend(inner, length, depth - 1);
    };
    depth % 2 == 0 ? net.add_if("c", body) : net.add_while("c", test, body);
  }

  std::string stretch(Net& net, std::string last, int64_t length) {
    for (int64_t i = 0; i < length; ++i) {
      const std::string next = name();
      i % 2 == 0 ? net.add("Mul", {last, "w"}, {next}) : net.add("Sin", {last}, {next});
      last = next;
    }
    return last;
  }

  std::string name() { return "v" + std::to_string(count_++); }

  Net finish(const std::string& last) {
    net_.add("SumElements", {last}, {"loss"});
    return std::move(net_);
  }

  Net net_;
  int64_t count_ = 0;
};

double count_operators(const Net& net) {
  double count = 0;
  for_each_operator(net, [&](const Operator& /*op*/) { count += 1; });
  return count;
}

// Linux keeps the resident size, and a peak of it that a process may reset.
double resident_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return 1024 * std::stod(line.substr(field.size()));
  }
  return 0;
}

double reset_peak_memory() {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";
  return resident_bytes("VmRSS:");
}

void measure(benchmark::State& state, const Net& forward) {
  using Clock = std::chrono::steady_clock;
  const GradientOptions options{.losses = {"loss"}, .wrt = {"x", "w"}};
  const double size = count_operators(forward);
  std::chrono::duration<double> building{};
  std::chrono::duration<double> naming{};
  for ([[maybe_unused]] const auto iteration : state) {
    Net net = forward;
    const double resident = reset_peak_memory();
    const auto start = Clock::now();
    GradientBuilder builder(net, options);
    const auto built = Clock::now();
    builder.write();
    const auto named = Clock::now();
    building += built - start;
    naming += named - built;
    state.SetIterationTime(std::chrono::duration<double>(named - start).count());
    state.counters["peak_bytes/op"] = (resident_bytes("VmHWM:") - resident) / size;
    state.counters["ops_out/op"] = count_operators(net) / size;
  }
  const double nanoseconds_for_each = 1e9 / size / static_cast<double>(state.iterations());
  state.counters["build_ns/op"] = building.count() * nanoseconds_for_each;
  state.counters["disambiguate_ns/op"] = naming.count() * nanoseconds_for_each;
}

void chain(benchmark::State& state) { measure(state, NetMaker().chain(state.range())); }
void fan_out(benchmark::State& state) { measure(state, NetMaker().fan_out(state.range())); }
void ifs(benchmark::State& state) { measure(state, NetMaker().ifs(state.range())); }
void loops(benchmark::State& state) { measure(state, NetMaker().loops(state.range())); }
void nest(benchmark::State& state) { measure(state, NetMaker().nest(state.range(0), state.range(1))); }

// Lambdas, since the type of `run` has another name in newer versions of the library.
constexpr auto kTimed = [](auto* run) { run->UseManualTime()->Unit(benchmark::kMillisecond)->MinTime(0.2); };
constexpr auto kLengths = [](auto* run) { run->RangeMultiplier(10)->Range(1'000, 1'000'000)->Apply(kTimed); };

BENCHMARK(chain)->Apply(kLengths);
BENCHMARK(fan_out)->Apply(kLengths);
BENCHMARK(ifs)->Apply(kLengths);
BENCHMARK(loops)->Apply(kLengths);
BENCHMARK(nest)
    ->ArgsProduct({{1'000, 10'000, 100'000, 1'000'000}, {32}})
    ->ArgsProduct({{100'000}, {2, 8, 128, 256}})
    ->Apply(kTimed);

}  // namespace
}  // namespace backflow

BENCHMARK_MAIN();
