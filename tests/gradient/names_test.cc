// How gradients are named and renamed, and whom the checker names.
#include <backflow/io.h>

#include "ops/primitives.h"
#include "ops/registry.h"
#include "tests/gradient/scalar_nets.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

TEST(Naming, SplitsAndSumsClashingGradients) {
  Net net;
  net.add("Sin", {"x"}, {"a"});
  net.add_if("yes", does("Mul", {"x", "w"}, "b"), does("Copy", {"w"}, "b"));
  net.add("Add", {"a", "b"}, {"y"});
  const TensorMap blobs = interpreted(trained(net, {"x"}), scalars({{"x", 0}, {"w", 5}}),
                                      {"x_grad_autosplit_0", "x_grad_autosplit_1", "x_grad"});
  EXPECT_EQ(blobs.at("x_grad_autosplit_0").item<float>(), 5);
  EXPECT_EQ(blobs.at("x_grad_autosplit_1").item<float>(), 1);
  EXPECT_EQ(blobs.at("x_grad").item<float>(), 6);
}

TEST(Naming, LeavesTheUsersBlobsAlone) {
  const Names own{"x_grad", "x_grad_autosplit_0", "y_grad", "y_saved", "tape", "_t0"};
  Net net;
  Numbers expected;
  for (const std::string& name : own) {
    net.add_if("yes", does("Copy", {"mine"}, name));
    expected[name] = 7;
  }
  net.add("Copy", {"x"}, {"y"});
  repeat(net, "n", does("Mul", {"y", "x"}, "y"));
  const auto [training, gradients] = differentiate(net, {.losses = {"y"}, .wrt = {"x"}});
  EXPECT_EQ(gradients[0].name, "x_grad_1");
  expected[gradients[0].name] = 12;
  EXPECT_TRUE(gives(training, {{"x", 2}, {"n", 2}, {"mine", 7}}, expected));
}

TEST(RenameOutput, ReachesTheWritersInBothBranches) {
  const auto example = [](const std::string& name) {
    Net net;
    net.add_if("condition", does("Copy", {"then_grad"}, name),
               [&](Net& branch) {
                 branch.add("Copy", {"else_grad"}, {"else_temp_grad"});
                 branch.add("Copy", {"else_temp"}, {name});
               })
        .outputs = {name, "else_temp_grad"};
    return net;
  };
  Net net = example("input_grad");
  rename_output(net.operators[0], 0, "input_grad_autosplit_0");
  EXPECT_EQ(to_text(net), to_text(example("input_grad_autosplit_0")));
  EXPECT_TRUE(fails_with([&] { rename_output(net.operators[0], 2, "z"); }, {"2 outputs"}));
}

TEST(RenameOutput, ReachesLaterReadersAtAnyDepthButNotEarlierOnes) {
  const auto example = [](const std::string& name) {
    Net net;
    net.add_if("yes",
               [&](Net& branch) {
                 branch.add("Sin", {"g"}, {"early"});
                 branch.add_if("no", does("Cos", {"g"}, name), does("Exp", {"g"}, name)).outputs = {name};
                 repeat(branch, "n", [&](Net& body) { body.add_if("yes", does("Mul", {name, "w"}, name)); });
                 branch.add("Copy", {name}, {"late"});
               })
        .outputs = {name};
    return net;
  };
  Net net = example("g");
  rename_output(net.operators[0], 0, "h");
  EXPECT_EQ(to_text(net), to_text(example("h")));
}

TEST(RenameOutput, RefusesAReaderOfEitherValue) {
  Net net;
  net.add_while("go", does("Sin", {"g"}, "g")).outputs = {"g"};
  net.add_if("yes",
             [](Net& branch) {
               branch.add_if("no", does("Copy", {"x"}, "g"));
               branch.add("Copy", {"g"}, {"y"});
             })
      .outputs = {"g"};
  const std::string before = to_text(net);
  for (Operator& op : net.operators) EXPECT_TRUE(fails_with([&] { rename_output(op, 0, "h"); }, {"\"g\"", op.type}));
  EXPECT_EQ(to_text(net), before);
}

TEST(RenameOutput, TakesTheOutputsThatTheBuildersList) {
  Net net;
  net.add_if(
      "yes",
      [](Net& branch) {
        branch.add("Sqr", {"x"}, {"square"});
        branch.add_if("yes", does("Add", {"square", "x"}, "y"));
      },
      does("Copy", {"x"}, "y"));
  EXPECT_EQ(net.operators[0].outputs, (Names{"y", "square"}));
  rename_output(net.operators[0], 0, "z");
  EXPECT_TRUE(gives(net, {{"x", 3}}, {{"z", 12}}));
  EXPECT_EQ(net.add_while("go", does("LT", {"x", "n"}, "go"), does("Sqr", {"x"}, "x")).outputs, (Names{"go", "x"}));
}

TEST(RenameOutput, RefusesANameThatASubnetReadsOrWouldOverwrite) {
  Net net;
  net.add_while("go", [](Net& body) {
    body.add("Sin", {"x"}, {"y"});
    body.add_if("deep", does("Cos", {"w"}, "later"));
  });
  const std::string before = to_text(net);
  for (const char* name : {"x", "w", "deep", "go"}) {
    EXPECT_TRUE(fails_with([&] { rename_output(net.operators[0], 0, name); }, {name, "While reads"}));
  }
  EXPECT_TRUE(fails_with([&] { rename_output(net.operators[0], 0, "later"); }, {"While writes"}));
  EXPECT_EQ(to_text(net), before);

  // Blobs of different branches never meet.
  Net choice;
  rename_output(choice.add_if("yes", does("Copy", {"a"}, "y"), does("Copy", {"b"}, "z")), 0, "z");
  EXPECT_TRUE(gives(choice, {{"a", 1}, {"b", 2}}, {{"z", 1}}));
}

TEST(Disambiguate, SumsEveryContribution) {
  const Net::Body a = does("Copy", {"a"}, "g");
  const Net::Body b = does("Copy", {"b"}, "g");
  const Net::Body read = does("Copy", {"g"}, "seen");
  const Net::Body twice = does("Add", {"g", "g"}, "g");
  const auto all = [](const std::vector<Net::Body>& bodies) -> Net::Body {
    return [=](Net& net) {
      for (const Net::Body& body : bodies) body(net);
    };
  };
  const auto when = [](const char* condition, const Net::Body& yes, const Net::Body& no = {}) -> Net::Body {
    return [=](Net& net) { net.add_if(condition, yes, no); };
  };
  const auto times = [](const char* trips, const Net::Body& body) -> Net::Body {
    return [=](Net& net) { repeat(net, trips, body); };
  };
  const Net::Body two_outputs = [](Net& net) { net.add("MulGradient", {"one", "a", "b"}, {"g", "g"}); };
  const std::pair<Net::Body, float> cases[] = {
      {a, 1},
      {all({a, b, b}), 21},
      {all({a, b, read, b}), 10},
      {all({a, b, twice, b}), 32},
      {two_outputs, 11},
      {all({b, two_outputs}), 21},
      {all({a, when("yes", b), when("no", b)}), 11},
      {all({when("no", a, all({b, when("yes", all({b, b}))})), a}), 31},
      {all({a, when("yes", twice), b}), 12},
      {all({a, when("no", twice), b}), 11},
      {times("three", b), 30},
      {all({a, times("none", b)}), 1},
      {all({a, times("three", all({b, times("two", a), when("no", b)}))}), 37},
      {times("three", all({does("LT", {"three_done", "one"}, "first"), when("first", b)})), 10},
      {all({a, times("three", twice), b}), 18},
  };
  for (const auto& [build, expected] : cases) {
    Net net;
    build(net);
    disambiguate(net, {"g"});
    EXPECT_TRUE(gives(net, {{"a", 1}, {"b", 10}, {"none", 0}, {"two", 2}, {"three", 3}}, {{"g", expected}}))
        << to_text(net);
  }
}

TEST(Disambiguate, NumbersThePartsAndSkipsNamesInUse) {
  Net net;
  net.add("Copy", {"g_autosplit_1"}, {"g"});
  net.add("Copy", {"b"}, {"g"});
  disambiguate(net, {"g"});
  ASSERT_EQ(net.operators.size(), 3);
  EXPECT_EQ(net.operators[2].inputs[0], "g_autosplit_0");
  EXPECT_NE(net.operators[2].inputs[1], "g_autosplit_1");
  EXPECT_TRUE(gives(net, {{"g_autosplit_1", 1}, {"b", 10}}, {{"g", 11}, {"g_autosplit_1", 1}}));
}

Primitive with_rule(Primitive primitive, std::string_view name, void (*rule)(Backward&)) {
  primitive.name = name;
  primitive.gradient = rule;
  return primitive;
}

// The rule of the cosine lacks its minus. That of the sine is right, but leads to the wrong cosine.
const Primitive kBadCos =
    with_rule(kCos, "BadCos", [](Backward& back) { back.give(0, back.grad() * emit(kSin, {back.input(0)})); });
const Primitive kSlySin = with_rule(kSin, "SlySin", [](Backward& back) {
  const Value x = back.input(0);
  back.give(0, back.grad() * emit(kBadCos, {x}));
});

GradientCheck check_in_a_loop(const Primitive& primitive, int order) {
  add_custom_primitive(kBadCos);
  add_custom_primitive(kSlySin);
  Net net;
  repeat(net, "n", [&](Net& body) {
    body.add("Mul", {"y", "w"}, {"y"});
    body.add(std::string(primitive.name), {"y"}, {"y"}).domain = "custom";
  });
  Workspace workspace;
  workspace.set(scalars({{"y", 0.5}, {"w", 0.7}, {"n", 2}}));
  return check_gradients(net, workspace, {.losses = {"y"}, .wrt = {"w"}}, order);
}

TEST(Checker, NamesARuleThatIsWrong) {
  const std::string fault = check_in_a_loop(kBadCos, 1).fault;
  EXPECT_NE(fault.find("order 1"), std::string::npos) << fault;
  EXPECT_NE(fault.find("that of BadCos \"y\""), std::string::npos) << fault;
}

TEST(Checker, NamesARuleThatIsWrongOnlyAtSecondOrder) {
  const GradientCheck first = check_in_a_loop(kSlySin, 1);
  EXPECT_TRUE(first.holds()) << first.fault;
  EXPECT_EQ(first.compared, 1);
  const std::string fault = check_in_a_loop(kSlySin, 2).fault;
  EXPECT_NE(fault.find("order 2"), std::string::npos) << fault;
  EXPECT_NE(fault.find("that of BadCos"), std::string::npos) << fault;
}

// Right but for a thousandth.
const Primitive kNearlySin = with_rule(kSin, "NearlySin", [](Backward& back) {
  back.give(0, back.grad() * emit(kCos, {back.input(0)}) * scalar_like(back.grad(), 1.001));
});

int runs_counted = 0;
const Primitive kCountedSin = [] {
  Primitive counted = with_rule(kSin, "CountedSin", kSin.gradient);
  counted.reference = [](Evaluation& node) {
    ++runs_counted;
    kSin.reference(node);
  };
  return counted;
}();

// Adds up Relu(w) * 100 for many weights, which all lie closer to the kink than a step is long, and f(v) / 10.
GradientCheck check_many_weights(int count, const Primitive& f) {
  add_custom_primitive(f);
  Net net;
  net.add(std::string(f.name), {"v"}, {"y"}).domain = "custom";
  net.add("Scale", {"y"}, {"y"}, {{"scale", 0.1}});
  Workspace workspace;
  workspace.set("v", Tensor::scalar(0.5));
  GradientOptions options{.losses = {{"y", "one"}}, .wrt = {"v"}};
  workspace.set("one", Tensor::scalar(1.0));
  for (int i = 0; i < count; ++i) {
    const std::string& weight = options.wrt.emplace_back("w" + std::to_string(i));
    workspace.set(weight, Tensor::scalar(i % 2 == 0 ? 1e-8 : -1e-8));
    net.add("Relu", {weight}, {"term"});
    net.add("Scale", {"term"}, {"term"}, {{"scale", 100.0}});
    net.add("Add", {"y", "term"}, {"y"});
  }
  return check_gradients(net, workspace, options);
}

TEST(Checker, RunsTheNetAFewTimesForManyWeightsEvenNearKinks) {
  runs_counted = 0;
  const GradientCheck check = check_many_weights(500, kCountedSin);
  EXPECT_TRUE(check.holds()) << check.fault;
  EXPECT_EQ(check.compared, 501);
  EXPECT_LT(runs_counted, 40);
}

TEST(Checker, FindsASmallFaultInASmallGradientAmongManyLargeOnes) {
  const std::string fault = check_many_weights(500, kNearlySin).fault;
  EXPECT_NE(fault.find("by \"v\", element 0"), std::string::npos) << fault;
  EXPECT_NE(fault.find("that of NearlySin"), std::string::npos) << fault;
}

TEST(Checker, SkipsTheMiddleOfAJump) {
  Net net;
  net.add("Sign", {"x"}, {"sign"});
  net.add("Add", {"x", "sign"}, {"y"});
  Workspace workspace;
  workspace.set("x", Tensor::from<float>({2}, {0, 2}));
  const GradientCheck check = check_gradients(net, workspace, {.losses = {"y"}, .wrt = {"x"}});
  EXPECT_TRUE(check.holds()) << check.fault;
  EXPECT_EQ(check.compared, 1);
  EXPECT_EQ(check.skipped, 1);
}

TEST(Checker, HoldsAComputedSeedFixedAndSkipsAKink) {
  Net net;
  net.add("Sin", {"x"}, {"seed"});
  net.add("Relu", {"k"}, {"t"});
  net.add("Add", {"x", "t"}, {"y"});
  Workspace workspace;
  workspace.set(scalars({{"x", 0.5}, {"k", 0}}));
  const GradientCheck check = check_gradients(net, workspace, {.losses = {{"y", "seed"}}, .wrt = {"x", "k"}});
  EXPECT_TRUE(check.holds()) << check.fault;
  EXPECT_EQ(check.compared, 1);
  EXPECT_EQ(check.skipped, 1);
}

}  // namespace
}  // namespace backflow::test
