// Arrays, nests, control flow, gradients and the trace cache.
#include <backflow/io.h>
#include <backflow/limits.h>
#include <backflow/onnx.h>

#include <cmath>
#include <thread>

#include "tests/support/scratch.h"
#include "tests/trace/arrays.h"

namespace backflow::test {
namespace {

using Pair = std::pair<Array, Array>;
using enum DType;

Pair loop(const std::function<Array(const Pair&)>& test, const std::function<Pair(const Pair&)>& body,
          const Pair& first) {
  return while_loop(test, body, first);
}
Pair sweep(const std::function<Pair(const Array&, const Array&)>& step, const Array& first, const Array& rows) {
  return scan(step, first, rows);
}
Array choose(const Array& condition, const std::function<Array()>& yes, const std::function<Array()>& no) {
  return cond(condition, yes, no);
}

Array power(const Array& x, const Array& n) {
  return loop([&](const Pair& s) { return s.first < n; },
              [&](const Pair& s) { return Pair(s.first + 1, s.second * x); }, {0, 1.0})
      .second;
}

Net traced_on_rows(const Unary& f, DType dtype = kFloat32) { return trace(f, Input{"x", dtype, {-1, 3}}); }

TEST(Arrays, GiveTheSameEagerCompiledAndFromASavedTraceWithAFreeBatch) {
  struct Case {
    Unary f;
    std::vector<double> expected;
  };
  const std::vector<Case> cases{
      {[](auto& x) { return -x[0] + 2 * x[-1] - 1; }, {6, 7, 8}},
      {[](auto& x) { return sum(x, {0}) / x.size(0); }, {2.5, 3.5, 4.5}},
      {[](auto& x) { return as_tensor({x.size(0), x.size(-1), 7}); }, {2, 3, 7}},
      {[](auto& x) { return as_tensor(x.size(0)); }, {2}},
      {[](auto& x) { return mean(x > 2 && x != 5, {1}); }, {1. / 3, 2. / 3}},
      {[](auto& x) { return sum(x <= 1 || !(x < 6)); }, {2}},
      {[](auto& x) { return where(x[0] >= 2, x[1], 0.5) * where(x[0] == 3, 2, 1); }, {0.5, 5, 12}},
      {[](auto& x) { return stack({amax(x), amin(x), prod(x), sum(abs(-x) * sign(x))}); }, {6, 1, 720, 21}},
      {[](auto& x) { return floor(x[0] / 2) + 10 * ceil(x[0] / 2) + 100 * (x[1] % 4); }, {10, 111, 221}},
      {[](auto& x) { return log(exp(x[0])) + pow(sqrt(x[0]), 4) + pow(sin(x[1]), 2) + pow(cos(x[1]), 2); }, {3, 7, 13}},
      {[](auto& x) { return stack({tanh(x), erf(x), sigmoid(x), softplus(x)}, -1)[0][0]; },
       {std::tanh(1), std::erf(1), 1 / (1 + std::exp(-1)), std::log1p(std::exp(1))}},
      {[](auto& x) { return relu(x[0] - 2) + maximum(x[0], 2) + minimum(x[0], 2); }, {3, 4, 6}},
      {[](auto& x) { return softmax(log(x), 0)[0] + exp(log_softmax(log(x)))[0]; },
       {.2 + 1. / 6, 2. / 7 + 2. / 6, 5. / 6}},
      {[](auto& x) { return cross_entropy(log(x), argmax(x)); }, {std::log(5) / 2}},
      {[](auto& x) { return matmul(x, transpose(x)); }, {14, 32, 32, 77}},
      {[](auto& x) { return matmul(x, x[0]) + matmul(x[0], x[0]); }, {28, 46}},
      {[](auto& x) { return reshape(x, {3, x.size(0)})[1]; }, {3, 4}},
      {[](auto& x) { return concatenate({slice(x, 1, -1, 1), zeros({x.size(0), 1}, x.dtype())}, 1); }, {2, 0, 5, 0}},
      {[](auto& x) { return squeeze(take(x, as_tensor({2}), 1), 1) + arange(x.size(0)); }, {3, 7}},
      {[](auto& x) { return sum(broadcast_to(x[0], {x.size(0), 3}) + ones_like(x) + zeros_like(x), {0}); }, {4, 6, 8}},
      {[](auto& x) { return cast(x[1], kUint8) / 2 + (cast(x[0], kUint8) < 257); }, {3, 3, 4}},
      {[](auto& x) { return call({.type = "LeakyRelu", .arguments = {{"alpha", 0.5}}}, {x[0] - 2})[0]; }, {-.5, 0, 1}},
      {[](auto& x) { return choose(sum(x) > 20, [&] { return x[0][0]; }, [] { return Array(9); }); }, {1}},
      {[](auto& x) { return choose(sum(x) > 21, [&] { return x[0][0]; }, [] { return Array(9); }); }, {9}},
      {[](auto& x) { return power(sum(x[0]), x.size(0)); }, {36}},
      {[](auto& x) { return sweep([](auto& c, auto& row) { return Pair(c + sum(row), c * row); }, 1.0, x).second; },
       {1, 2, 3, 28, 35, 42}},
      {[](auto& x) {  // The two parts of the state change places.
         return loop([](auto& s) { return s.first < s.second; }, [](auto& s) { return Pair(s.second, s.first); },
                     {x[0][0], x[1][0]})
             .second;
       },
       {1}},
      {[](auto& x) {  // The state grows.
         const auto body = [](auto& s) { return Pair(concatenate({s.first, s.first}), s.second + s.first.size(0)); };
         return loop([](auto& s) { return s.first.size(0) < 20; }, body, {x[0], 0}).second;
       },
       {3 + 6 + 12}},
      {derivative([](auto& x) { return sum(x * x) / x.size(0); }), {1, 2, 3, 4, 5, 6}},
  };
  const Scratch scratch;
  for (const DType dtype : {kFloat32, kFloat64}) {
    const Tensor x = floats({2, 3}, {1, 2, 3, 4, 5, 6}).cast(dtype);
    for (const auto& [f, expected] : cases) {
      SCOPED_TRACE(testing::PrintToString(expected));
      const Array eager = f(x);
      EXPECT_TRUE(holds(eager, expected));
      const Array fast = jit(f)(x);
      EXPECT_TRUE(holds(fast, expected) && fast.shape() == eager.shape());
      const Net saved = parse_net(to_text(traced_on_rows(f, dtype)));
      EXPECT_TRUE(holds(compiled(saved, {{"x", x}}, {"output"})["output"], expected));
      const Tensor more = concatenate({x, x, x * 2}).tensor();
      EXPECT_TRUE(holds(interpreted(saved, {{"x", more}}, {"output"})["output"], f(more).tensor().to_vector<double>()));
      if (dtype != kFloat32) continue;
      export_onnx(saved, scratch.path("f.onnx"));
      EXPECT_TRUE(holds(interpreted(load_net(scratch.path("f.onnx")), {{"x", more}}, {"output"})["output"],
                        f(more).tensor().to_vector<double>()));
    }
  }
}

TEST(Arrays, PlainNumbersTakeTheTypeThatTheyMeet) {
  const Binary product = [](auto& x, auto& y) { return x * (y * y); };
  EXPECT_EQ(jit(product)(scalar(1), 0.1).tensor(), Tensor::scalar(0.1 * 0.1));
  EXPECT_EQ(jit(product)(as_tensor(1.0), 0.5).tensor(), Tensor::scalar(0.25F));
  EXPECT_EQ(as_tensor({1, 2.5}).tensor(), floats({2}, {1, 2.5}));
  EXPECT_EQ(as_tensor({1, 2}).tensor(), ints({1, 2}));
  EXPECT_EQ(as_tensor({0.1}, kFloat64).tensor(), doubles({0.1}).tensor());
  EXPECT_TRUE(as_tensor(2) > 1);
}

TEST(Arrays, AScanOfNoRowsKnowsItsTypes) {
  const auto [state, outputs] =
      sweep([](auto& c, auto& row) { return Pair(c + 1, row * 2); }, scalar(5), zeros({0, 3}));
  EXPECT_TRUE(holds(state, {5}));
  EXPECT_EQ(outputs.tensor(), Tensor::zeros(kFloat32, {0, 3}));
}

TEST(Traces, FaultsComeAtTheCallThatCausesThem) {
  Array leaked;
  const auto tracing = [](Unary f) { return [f = std::move(f)] { traced_on_rows(f); }; };
  const auto same = [](auto& x) { return [&x] { return x; }; };
  expect_faults({
      {tracing([](auto& x) { return sum(x) > 0 ? x : -x; }), "Use cond() in place of `if`"},
      {tracing([](auto& x) { return Array(x.shape()[0]); }), "use size(axis)"},
      {tracing([](const Array& x) { return Array(sum(x).item<float>()); }), "has no elements until the net runs"},
      {tracing([](auto& x) { return x + zeros({4}); }), "Add: the shapes [-1, 3] and [4] do not broadcast"},
      {tracing([](auto& x) { return x * doubles({1}); }), "float32 and float64 arrays do not mix"},
      {tracing([&](auto& x) { return choose(sum(x), same(x), same(x)); }), "a condition must be one bool"},
      {tracing([&](auto& x) { return choose(true, same(x), [&] { return x[0]; }); }),
       "leaf 0 is float32[?, 3] and float32[3]"},
      {tracing([](auto& x) { return cond(true, [&] { return Arrays{x}; }, [] { return Arrays(); })[0]; }),
       "[r] and []"},
      {tracing([&](auto& x) { return choose(true, [&] { return leaked = -x; }, same(x)) + leaked; }),
       "escaped from the branch"},
      {[&] { leaked + 1; }, "escaped from its trace"},
      {tracing([&](auto& x) { return x + leaked; }), "escaped from its trace"},
      {tracing([&](auto& x) { return derivative([&](auto& y) { return leaked = sum(y); })(x) + leaked; }),
       "escaped from"},
      {[] { loop([](auto&) { return true; }, [](auto& s) { return Pair(s.first * 0.5, 0); }, {as_tensor(1), 0}); },
       "leaf 0 is int64[] and float32[]"},
      {[] { sweep([](auto& c, auto&) { return Pair(c, c); }, 0, 1); }, "along a scalar"},
      {[] { derivative([](auto& x) { return x; })(ones({2})); }, "that of one float"},
      {[] { derivative([](auto& x) { return x * 1.0; })(3); }, "nothing to differentiate by"},
      {[] { derivative([](auto& x) { return x; })(scalar(1).inference_only()); }, "no backward pass"},
      {[] { trace(Unary([](auto& x) { return x; }), Input{"output"}); }, "as is another input"},
      {[] { zeros({2.5}); }, "a size must be one integer"},
      {[] { static_cast<void>(static_cast<bool>(ones({2}))); }, "only one element"},
  });
  EXPECT_FALSE((scalar(1) + 1).is_traced());
}

TEST(Arrays, AnEagerLoopCanBeCancelled) {
  const std::atomic<bool> stop = true;
  const CancelWhen guard(stop);
  EXPECT_THROW(loop([](auto&) { return true; }, [](auto& s) { return s; }, {0, 0}), Cancelled);
}

TEST(Traces, BelongToOneThread) {
  traced_on_rows([](const Array& x) {
    std::jthread([&] {
      EXPECT_TRUE(holds(scalar(1) + 1, {2}));
      EXPECT_TRUE(fails_with([&] { x + 1; }, {"not this thread's"}));
    }).join();
    return x;
  });
}

TEST(Gradients, ComposeToAnyOrderThroughControlFlow) {
  const std::vector<Unary> fifth_powers{
      [](auto& x) { return power(x, 5); },
      [](auto& x) { return choose(x > 0, [&] { return power(x, 5); }, [&] { return sqrt(-x); }); },
      [](auto& x) {
        return sweep([&](auto& c, auto& n) { return Pair(c * power(x, n), c); }, 1.0, as_tensor({2, 0, 3})).first;
      },
      [](auto& x) {
        return sweep([](auto& c, auto& row) { return Pair(c * row, c * row); }, x, x * ones({4}, kFloat64)).second[3];
      },
      // Gradients inside a loop and a branch.
      [](auto& x) {
        const Unary twice_itself = derivative([](auto& y) { return y * y; });
        const auto body = [&](auto& s) { return Pair(s.first + 1, s.second * twice_itself(x) / 2); };
        return loop([](auto& s) { return s.first < 4; }, body, {0, x}).second;
      },
      [](auto& x) {
        return choose(x > 0, [&] { return derivative([](auto& y) { return power(y, 6); })(x) / 6; }, [&] { return x; });
      },
  };
  for (Unary f : fifth_powers) {
    for (const double expected : {32, 80, 160, 240}) {
      EXPECT_TRUE(holds(f(scalar(2)), {expected}, 1e-12));
      f = derivative(f);
    }
  }
}

TEST(Gradients, DoNotConfuseAnArgumentWithItsCapture) {
  const Unary f = [](auto& x) { return x * derivative([&](auto& y) { return x + y; })(x); };
  EXPECT_TRUE(holds(derivative(f)(3.0), {1}));
  const Unary g = [](auto& x) { return derivative([&](auto& y) { return x * y * y; })(x); };
  EXPECT_TRUE(holds(derivative(g)(3.0), {12}));
  EXPECT_TRUE(holds(derivative([](auto& x) { return stop_gradient(x) * x; })(3.0), {3}));
}

struct Line {
  auto fields() { return std::tie(slope, shifts); }

  Array slope;
  NamedArrays shifts;
};

TEST(Gradients, HaveTheStructureOfTheFirstArgument) {
  const auto f = [](const Line& line, const Array& x) {
    const Array y = line.slope * x + line.shifts.at("a") * line.shifts.at("frozen");
    return Pair(sum(y), y);
  };
  const Line line{scalar(2), {{"a", scalar(3)}, {"frozen", scalar(5).without_gradient()}, {"unused", ones({2})}}};
  const auto [value, gradient] = value_and_grad(f)(line, doubles({1, 10}));
  EXPECT_TRUE(holds(value.first, {52}) && holds(value.second, {17, 35}));
  EXPECT_TRUE(holds(gradient.slope, {11}) && holds(gradient.shifts.at("a"), {10}));
  EXPECT_TRUE(holds(gradient.shifts.at("frozen"), {0}) && holds(gradient.shifts.at("unused"), {0, 0}));
}

TEST(Pullbacks, RunForwardOnceAndTakeSeedsLater) {
  const Parameter calls("calls", Tensor::scalar(0), false);
  const Parameter w("w", Tensor::scalar(3.0));
  const Unary f = [&](const Array& x) {
    calls.set(calls + 1);
    return w * power(sum(x), 3) * x * (random_uniform({}, kFloat64) + 1);
  };
  const Unary seeds_later = [&](const Array& x) {
    const auto [y, pullback] = vjp(f, x);
    const Array draw = y[0] / 81;
    w.set(100);
    random_uniform({});
    const auto [first, by_name] = pullback.with_parameters(doubles({1, 0}));
    const Array second = std::get<0>(pullback(doubles({0, 2})));
    w.set(3);
    return concatenate({std::get<0>(first), second, expand_dims(by_name.at("w"), 0)}) / draw;
  };
  EXPECT_TRUE(holds(seeds_later(doubles({1, 2})), {162, 81, 324, 486, 27}, 1e-12));
  EXPECT_TRUE(holds(jit(seeds_later)(doubles({1, 2})), {162, 81, 324, 486, 27}, 1e-12));
  EXPECT_EQ(calls.tensor().item<int>(), 2);

  const auto pullback = vjp(f, doubles({1, 2})).second;
  expect_faults(
      {{[&] { pullback(doubles({1})); }, "is float64[2], so its seed cannot be float64[1]"},
       {[&] { pullback(doubles({1, 1}), {doubles({1, 1})}); }, "nderivs = 2"},
       {[&] { jit(Unary([&](auto& v) { return std::get<0>(pullback(v)); }))(doubles({1, 1})); }, "outside a trace"}});
}

TEST(Nests, HaveDescriptorsAndComeBack) {
  const Array r = scalar(1);
  const Array n = scalar(2).without_gradient();
  using Deep = std::tuple<Array, Array, std::vector<std::tuple<Array, std::tuple<Array>, Array>>>;
  const Flat flat = flatten(Deep{r, n, {{7, {r}, r}}});
  EXPECT_EQ(flat.descriptor, "(rn[(n(r)r)])");
  EXPECT_TRUE(holds(stack(flat.leaves), {1, 2, 7, 1, 1}));
  EXPECT_EQ(flatten(Deep{r, n, {{7, {r.inference_only()}, r}}}).descriptor, "(vv[(v(v)v)])");
  const Flat back = flatten(unflatten<Deep>({Arrays(5, r), "(nr[(n(n)r)])"}));
  EXPECT_EQ(back.descriptor, "(nr[(n(n)r)])");
  EXPECT_TRUE(holds(std::get<0>(std::get<2>(unflatten<Deep>(flat))[0]), {7}));

  // A list of unlike items needs a Nest, whose structure is a value.
  const Nest mixed = Nest::tuple({r, n, Nest::list({n, Nest::tuple({r}), r})});
  EXPECT_EQ(flatten(mixed).descriptor, "(rn[n(r)r])");
  EXPECT_EQ(flatten(Nest::tuple({r, n, Nest::list({n, Nest::tuple({r}), r.inference_only()})})).descriptor,
            "(vv[v(v)v])");
  EXPECT_EQ(flatten(unflatten(flatten(mixed))).descriptor, "(rn[n(r)r])");
  EXPECT_TRUE(holds(unflatten(flatten(mixed))[2][0].leaf(), {2}));

  const Flat line = flatten(Line{r, {{"", r}, {"a:}\\,{", n}, {"r", r}}});
  EXPECT_EQ(line.descriptor, "(r{:r,a\\:\\}\\\\,{:n,r:r})");
  EXPECT_TRUE(holds(unflatten<Line>(line).shifts.at("a:}\\,{"), {2}));
  EXPECT_TRUE(holds(unflatten(line)[1].at("a:}\\,{").leaf(), {2}));
  EXPECT_EQ(flatten(unflatten(line)).descriptor, line.descriptor);
  EXPECT_EQ(flatten(std::pair(std::array{1.0, 2.0}, Arrays())).descriptor, "([rr][])");

  expect_faults({{[&] { unflatten<Pair>({{r}, "(rr)"}); }, "too few tensors"},
                 {[&] { unflatten<Pair>({{r, r, r}, "(rr)"}); }, "too many tensors"},
                 {[&] { unflatten<Pair>({{r, r}, "[rr]"}); }, "does not fit the C++ type"},
                 {[&] { mixed.leaf(); }, "is no leaf"},
                 {[&] { mixed[3]; }, "has no item 3"}});
  for (const char* text : {"", "(r", "(r]", "r)", "rr", "(x)", "{a}", "{a:", "{a:r b:r}", "{a\\", "{a:r,}", "{a:}"}) {
    EXPECT_TRUE(fails_with([&] { unflatten({{r}, text}); }, {"is malformed"})) << text;
  }
}

TEST(Cache, KeepsOneTraceForEachKey) {
  int traces = 0;
  const auto f = jit([&](const Arrays& list) {
    ++traces;
    return Line{sum(concatenate(list)), {{"first", list[0]}}};
  });
  const Array x = ones({2});
  const std::vector<Arrays> calls{
      {x}, {x, x}, {ones({3})}, {ones({2, 1})}, {doubles({1, 2})}, {x.without_gradient()}, {x.inference_only()}};
  for (const Arrays& list : calls) {
    EXPECT_FALSE(f.has_trace_for(list));
    f(list);
    EXPECT_TRUE(f.has_trace_for(list));
  }
  const Line result = f(Arrays{x * 2});
  EXPECT_TRUE(holds(result.slope, {4}) && holds(result.shifts.at("first"), {2, 2}));
  const auto counts = [&] {
    return std::vector<int64_t>{traces, f.hits(), f.misses(), static_cast<int64_t>(f.size())};
  };
  EXPECT_EQ(counts(), (std::vector<int64_t>{7, 1, 7, 7}));
  f.retrace(calls[0]);
  EXPECT_EQ(counts(), (std::vector<int64_t>{8, 1, 7, 7}));
  f.set_enabled(false);
  EXPECT_TRUE(holds(f(calls[0]).slope, {2}));
  f.set_enabled(true);
  f.clear();
  EXPECT_EQ(counts(), (std::vector<int64_t>{9, 1, 7, 0}));
}

TEST(Cache, AHitTakesEveryKindOfLeafAndKeepsNone) {
  const Parameter parameter("p", Tensor::scalar(100.0F));
  const auto f =
      jit([](const Arrays& many, const Nest& nest, const Array& p, const Array& flag, const Array& /*idle*/) {
        return std::pair(Nest::list({many.back(), nest.at("k").leaf()}), where(flag, many[0] + p, many[0]));
      });
  for (int turn = 0; turn < 3; ++turn) {
    std::vector<float> many(20, 1.0F + static_cast<float>(turn));
    many.back() = -1;
    const auto [passed, chosen] = f(many, Nest::map({{"k", Array(turn)}}), parameter, turn == 1, 0.5);
    EXPECT_EQ(passed[0].leaf().item<float>(), -1);
    EXPECT_EQ(passed[1].leaf().item<int>(), turn);
    EXPECT_EQ(chosen.item<float>(), turn == 1 ? 102 : 1 + turn);
  }
  EXPECT_EQ(f.hits(), 2);

  const auto doubled = jit([](const Array& x) { return x + x; });
  const auto lent = std::make_shared<float>(2);
  for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(doubled(Tensor::wrap({}, lent.get(), lent)).item<float>(), 4);
  EXPECT_EQ(lent.use_count(), 1);
}

TEST(Cache, SeesParametersChange) {
  const Parameter w("w", Tensor::scalar(2.0F));
  const auto f = jit(Unary([&](auto& x) { return w * x; }));
  EXPECT_TRUE(holds(f(3.0), {6}));
  w.set(5);
  EXPECT_TRUE(holds(f(3.0), {15}));
  w.set_dtype(kFloat64);
  EXPECT_EQ(f(3.0).dtype(), kFloat64);
  w.set_trained(false);
  EXPECT_TRUE(f.vjp(3.0).second.with_parameters(1.0).second.empty());
  EXPECT_EQ(f.misses(), 3);
}

TEST(Cache, PreparesAsManyDerivativesAsAsked) {
  const Unary cube = [](auto& x) { return power(x, 3); };
  const auto f = jit(cube, {.nderivs = 3});
  f(scalar(2).inference_only());
  EXPECT_EQ(f.derivatives(), 0);
  EXPECT_TRUE(fails_with([&] { f.vjp(scalar(2).inference_only()).second(1.0); }, {"no backward pass"}));
  f(scalar(2));
  EXPECT_EQ(f.derivatives(), 3);
  const Unary three_orders = [&](const Array& x) {
    const auto pull = f.vjp(x).second;
    return stack({std::get<0>(pull(1.0)), std::get<0>(pull(1.0, {10.0})), std::get<0>(pull(2.0, {10.0, 3.0}))});
  };
  EXPECT_TRUE(holds(three_orders(scalar(2)), {12, 120, 360}));
  EXPECT_TRUE(holds(jit(three_orders)(scalar(2)), {12, 120, 360}));

  const auto lazy = jit(cube);
  lazy(scalar(2));
  EXPECT_EQ(lazy.derivatives(), 0);
  EXPECT_TRUE(holds(std::get<0>(lazy.vjp(scalar(2)).second(1.0)), {12}));
  EXPECT_EQ(lazy.misses(), 1);
}

TEST(Cache, IsBoundedAndSharedByThreads) {
  const auto f = jit(Unary([](auto& x) { return sum(x); }), {.capacity = 3});
  for (const int size : {1, 2, 3, 1, 4}) f(ones({size}));
  EXPECT_TRUE(f.has_trace_for(ones({1})) && !f.has_trace_for(ones({2})));
  std::atomic<int> wrong = 0;
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 50; ++i) wrong += f(ones({i / 2 % 5})).item<int>() == i / 2 % 5 ? 0 : 1;
      });
    }
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(f.hits() + f.misses(), 205);
  EXPECT_EQ(f.size(), 3);
}

TEST(Cache, VerifyFindsStaleTracesAndChangesNothing) {
  const Parameter w("w", Tensor::scalar(2.0F));
  double shift = 0;
  double slope = 0;
  double step = 1;
  const auto f = jit(Unary([&](auto& x) {
    w.set(w + step);
    return x * random_uniform({2}) + shift + slope * (x - stop_gradient(x));
  }));
  seed_random(1);
  const auto verify = [&] { f.verify(ones({2})); };
  verify();
  slope = 1;
  EXPECT_TRUE(fails_with(verify, {"of the gradients"}));
  step = 2;
  EXPECT_TRUE(fails_with(verify, {"of the parameters"}));
  shift = 1;
  EXPECT_TRUE(fails_with(verify, {"of the results"}));
  f.retrace(ones({2}));
  verify();
  EXPECT_EQ(w.tensor(), Tensor::scalar(2.0F));
  const Array next = random_uniform({});
  seed_random(1);
  EXPECT_EQ(next.tensor(), random_uniform({}).tensor());
}

}  // namespace
}  // namespace backflow::test
