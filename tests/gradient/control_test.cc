// Branches, loops and Do: their values, their gradients, their limits and their errors.
#include <backflow/io.h>

#include <cmath>

#include "tests/gradient/scalar_nets.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

size_t count_operators(const Net& net) {
  size_t count = net.operators.size();
  for (const Operator& op : net.operators) {
    for (const Argument& argument : op.arguments) count += argument.net() ? count_operators(*argument.net()) : 0;
  }
  return count;
}

TEST(Gradients, OfOverwrittenAndRereadBlobs) {
  Net net;  // y = x^4 + x^2
  net.add("Mul", {"x", "x"}, {"x"});
  net.add("Mul", {"x", "x"}, {"y"});
  net.add("Add", {"y", "x"}, {"y"});
  net.add("Copy", {"zero"}, {"x"});
  EXPECT_TRUE(gives(trained(net, {"x"}), {{"x", 2}}, {{"y", 20}, {"x", 0}, {"x_grad", 36}}));
}

TEST(Gradients, OfSeveralLossesWithSeedsAndStops) {
  Net net;
  net.add("StopGradient", {"x"}, {"fixed"});
  net.add("Mul", {"x", "fixed"}, {"y"});
  net.add("Mul", {"y", "x"}, {"z"});
  const Net training = differentiate(net, {.losses = {"y", {"z", "seed"}}, .wrt = {"x"}}).net;
  EXPECT_TRUE(gives(training, {{"x", 3}, {"seed", 10}}, {{"x_grad", 3 + 10 * 18}}));
}

TEST(Gradients, PassABranchThatIsAbsent) {
  for (const bool taken : {true, false}) {
    Net net;
    net.add_if(taken ? "yes" : "no", does("Mul", {"y", "w"}, "y"));
    EXPECT_TRUE(gives(trained(net, {"y", "w"}), {{"y", 3}, {"w", 5}},
                      {{"y", taken ? 15 : 3}, {"y_grad", taken ? 5 : 1}, {"w_grad", taken ? 3 : 0}}));
  }
}

TEST(Gradients, OfAPowerToTheThirdOrder) {
  Net net;  // y = w^(n m)
  net.add("Copy", {"one"}, {"y"});
  repeat(net, "n", [](Net& outer) { repeat(outer, "m", does("Mul", {"y", "w"}, "y")); });
  Names derivatives{"y"};
  for (int order = 1; order <= 3; ++order) {
    Differentiated next = differentiate(net, {.losses = {derivatives.back()}, .wrt = {"w"}});
    net = parse_net(to_text(next.net));
    derivatives.push_back(next.gradients[0].name);
  }
  for (const auto& [n, m] : {std::pair{0, 2}, {2, 0}, {1, 1}, {1, 2}, {2, 3}}) {
    Numbers expected;
    float factor = 1;
    for (int order = 0; order <= 3; ++order) {
      expected[derivatives[order]] = std::ldexp(factor, n * m - order);
      factor *= n * m - order;
    }
    EXPECT_TRUE(gives(net, {{"w", 2}, {"n", n}, {"m", m}}, expected)) << n << " by " << m << " trips";
  }
}

TEST(Gradients, OfALoopWhoseLengthDependsOnTheData) {
  const Net::Body test = does("LT", {"y", "limit"}, "go");
  Net net;
  test(net);
  net.add_while("go", [&](Net& body) {
    body.add("Mul", {"y", "w"}, {"y"});
    test(body);
  });
  const Net training = trained(net, {"y", "w", "limit"});
  EXPECT_TRUE(gives(training, {{"y", 1}, {"w", 2}, {"limit", 7}}, {{"y_grad", 8}, {"w_grad", 12}, {"limit_grad", 0}}));
  EXPECT_TRUE(gives(training, {{"y", 9}, {"w", 2}, {"limit", 7}}, {{"y_grad", 1}, {"w_grad", 0}}));
}

TEST(Gradients, CountTheLastRunOfACondNet) {
  Net net;  // 1, 2 | 5, 10 | 13, 26: y = ((y w + b) w + b) w
  const auto head = [](Net& test) {
    test.add("Mul", {"y", "w"}, {"y"});
    test.add("LT", {"y", "limit"}, {"go"});
  };
  net.add_while("go", head, does("Add", {"y", "b"}, "y"));
  EXPECT_TRUE(gives(trained(net, {"y", "w", "b"}), {{"y", 1}, {"w", 2}, {"b", 3}, {"limit", 20}},
                    {{"y", 26}, {"y_grad", 8}, {"w_grad", 27}, {"b_grad", 6}}));
}

TEST(Gradients, FollowCarriesThatSwap) {
  Net net;
  repeat(net, "n", [](Net& body) {  // Fibonacci
    body.add("Add", {"x", "y"}, {"t"});
    body.add("Copy", {"y"}, {"x"});
    body.add("Copy", {"t"}, {"y"});
  });
  EXPECT_TRUE(gives(trained(net, {"x", "y"}), {{"x", 0}, {"y", 1}, {"n", 6}}, {{"x_grad", 8}, {"y_grad", 13}}));
}

TEST(Gradients, TakeNoNanFromWhatDidNotRun) {
  Net net;  // sqrt(x) and its derivative are NaN, but only the untaken branch and the loop of no trips read it.
  net.add("Sqrt", {"x"}, {"root"});
  net.add("LT", {"zero", "x"}, {"positive"});
  const auto with_nan = [](Net& branch) {
    branch.add("Log", {"x"}, {"t"});
    branch.add("Mul", {"t", "root"}, {"y"});
  };
  net.add_if("positive", with_nan, does("Mul", {"x", "x"}, "y"));
  repeat(net, "n", does("Mul", {"y", "root"}, "y"));
  const auto [second, gradients] = differentiate(trained(net, {"x"}), {.losses = {"x_grad"}, .wrt = {"x"}});
  EXPECT_TRUE(gives(second, {{"x", -3}, {"n", 0}}, {{"y", 9}, {"x_grad", -6}, {gradients[0].name, 2}}));
}

// Inside, `in` and `out` are the two outer blobs.
Operator& add_do(Net& net, const std::string& in, const std::string& out, const Net::Body& body) {
  Net inner;
  body(inner);
  return net.add("Do", {in, "scope"}, {out, "scope"},
                 {{"net", inner}, {"inner_blobs", Names{"in", "out"}}, {"outer_blobs_idx", {0, 1}}});
}

TEST(Do, KeepsItsLocalsToItself) {
  Net net;
  net.add("CreateScope", {}, {"scope"});
  net.add("HasScope", {"scope"}, {"before"});
  net.add("Add", {"x", "x"}, {"t"});
  add_do(net, "x", "y", [](Net& inner) {
    inner.add("Mul", {"in", "in"}, {"t"});
    inner.add("Mul", {"t", "in"}, {"out"});
  });
  net.add("HasScope", {"scope"}, {"after"});
  net.add("Add", {"y", "t"}, {"y"});
  EXPECT_TRUE(gives(net, {{"x", 3}}, {{"y", 33}, {"t", 6}, {"before", 0}, {"after", 1}}));
  EXPECT_TRUE(gives(trained(net, {"x"}), {{"x", 3}}, {{"x_grad", 29}}));
}

TEST(Do, SeesEarlierLocalsOnlyInAReusedWorkspace) {
  for (const bool reuse : {true, false}) {
    Net net;
    net.add("CreateScope", {}, {"scope"});
    net.add("Copy", {"one"}, {"t"});
    add_do(net, "x", "y", does("Mul", {"in", "in"}, "t"));
    add_do(net, "x", "y", does("Mul", {"t", "in"}, "out")).arguments.emplace_back("reuse_workspace", reuse);
    if (reuse) {
      EXPECT_TRUE(gives(net, {{"x", 2}}, {{"y", 8}}));
      EXPECT_TRUE(gives(trained(net, {"x"}), {{"x", 2}}, {{"x_grad", 12}}));
      continue;
    }
    for (const auto runner : {interpreted, compiled}) {
      EXPECT_TRUE(fails_with([&] { runner(net, scalars({{"x", 2}}), {"y"}); }, {"Mul", "t\" is not set"}));
    }
  }
}

TEST(Do, ThatInheritsABindingIsOnlyInterpreted) {
  Net net;
  net.add("CreateScope", {}, {"scope"});
  add_do(net, "x", "y", does("Copy", {"in"}, "out"));
  Net inner;
  inner.add("Add", {"x", "x"}, {"out"});
  net.add("Do", {"x", "scope"}, {"scope"},
          {{"net", inner}, {"inner_blobs", Names{"x"}}, {"outer_blobs_idx", {0}}, {"reuse_workspace", 1}});
  EXPECT_EQ(interpreted(net, scalars({{"x", 2}}), {"y"}).at("y").item<float>(), 4);
  EXPECT_TRUE(fails_with([&] { compiled(net, scalars({{"x", 2}}), {"y"}); }, {"\"out\" is bound by an earlier Do"}));
}

TEST(Do, DrawsNewRandomNumbersOnEachCall) {
  Net net;
  net.add("CreateScope", {}, {"scope"});
  for (const char* out : {"y", "z"}) {
    add_do(net, "x", out, [](Net& inner) { inner.add("UniformFill", {}, {"out"}, {{"shape", {4}}}); });
  }
  const TensorMap drawn = interpreted(net, scalars({{"x", 0}}), {"y", "z"});
  EXPECT_FALSE(drawn.at("y") == drawn.at("z"));
  EXPECT_TRUE(plan_agrees(net, scalars({{"x", 0}}), {"y", "z"}));
}

// Branches and loops in turn, each of which runs once and multiplies y by w.
Net nest(int depth) {
  Net net;
  for (int level = 0; level < depth; ++level) {
    net.add("Mul", {"y", "w"}, {"y"});
    Net outer;
    if (level % 2 == 0) {
      outer.add("If", {"yes"}, {}).arguments.emplace_back("then_net", std::move(net));
    } else {
      net.add("Copy", {"no"}, {"go"});
      outer.add("Copy", {"yes"}, {"go"});
      outer.add("While", {"go"}, {}).arguments.emplace_back("loop_net", std::move(net));
    }
    net = std::move(outer);
  }
  return net;
}

TEST(Size, GrowsLinearlyWithDepth) {
  const auto sizes = [](int depth) {
    const Net first = trained(nest(depth), {"w"});
    const Net second = differentiate(first, {.losses = {"w_grad"}, .wrt = {"w"}}).net;
    return std::pair{count_operators(first), count_operators(second)};
  };
  const auto shallow = sizes(10);
  const auto deep = sizes(100);
  EXPECT_LE(deep.first, 11 * shallow.first);
  EXPECT_LE(deep.second, 11 * shallow.second);
}

TEST(Size, NestingEndsAt256) {
  const Numbers inputs{{"y", 1}, {"w", 1}};
  EXPECT_TRUE(gives(parse_net(to_text(trained(nest(256), {"w"}))), inputs, {{"w_grad", 256}}));
  const Net deeper = nest(257);
  EXPECT_TRUE(fails_with([&] { trained(deeper, {"w"}); }, {"256"}));
  EXPECT_TRUE(fails_with([&] { interpreted(deeper, scalars(inputs), {"y"}); }, {"256"}));
  EXPECT_TRUE(fails_with([&] { compiled(deeper, scalars(inputs), {"y"}); }, {"256"}));
}

TEST(Size, ALongChainNeedsNoDeepRecursion) {
  constexpr int kLength = 200'000;
  Net net;
  net.add("Mul", {"w", "w"}, {"y"});
  for (int i = 1; i < kLength; ++i) net.add("Negative", {"y"}, {"y"});
  const TensorMap results = compiled(trained(net, {"w"}), scalars({{"w", 3}}), {"y", "w_grad"});
  EXPECT_EQ(results.at("y").item<float>(), -9);
  EXPECT_EQ(results.at("w_grad").item<float>(), -6);
}

TEST(Size, ALongTapeNeedsNoDeepRecursion) {
  Net net;
  repeat(net, "n", does("Mul", {"y", "w"}, "y"));
  const TensorMap inputs = scalars({{"y", 1}, {"w", 1}, {"n", 200'000}});
  EXPECT_EQ(compiled(trained(net, {"w"}), inputs, {"w_grad"}).at("w_grad").item<float>(), 200'000);
}

TEST(Errors, NameTheFileThePathTheOperatorAndTheBlob) {
  const auto in_second_trip = [](const Net::Body& fault) {
    Net net{.source = "model.pbtxt"};
    repeat(net, "n", [&](Net& body) {
      body.add("LT", {"n_done", "one"}, {"first"});
      body.add_if("first", does("Copy", {"x"}, "y"), fault);
    });
    return net;
  };
  TensorMap inputs = scalars({{"n", 2}});
  inputs["x"] = floats({2}, {1, 2});
  inputs["wide"] = floats({3}, {1, 2, 3});
  const std::pair<Net::Body, const char*> faults[] = {
      {does("Add", {"x", "wide"}, "y"), R"(input "wide" is float32[3])"},
      {does("Add", {"x", "wode"}, "y"), R"(Add "y": the blob "wode" is not set)"},
      {[](Net& net) { net.add_if("x", does("Sin", {"x"}, "y")); }, R"(the condition "x" must be a bool)"},
  };
  for (const auto& fault : faults) {
    const Net forward = in_second_trip(fault.first);
    for (const Net& net : {forward, trained(forward, {"x"})}) {
      for (const auto runner : {interpreted, compiled}) {
        EXPECT_TRUE(
            fails_with([&] { runner(net, inputs, {"y"}); },
                       {R"(model.pbtxt: While on "go" (iteration 1) > If on "first" (else) > )", fault.second}));
      }
    }
  }
  const Net unknown = in_second_trip(does("Tanhh", {"x"}, "y"));
  EXPECT_TRUE(fails_with([&] { trained(unknown, {"x"}); }, {"model.pbtxt: While", "(else) > Tanhh"}));
  EXPECT_TRUE(fails_with([&] { trained(nest(2), {"v"}); }, {R"(no blob "v")"}));
}

}  // namespace
}  // namespace backflow::test
