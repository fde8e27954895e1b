#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include <cmath>

#include "exec/plan.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

// Two steps on w^2 from w = 1, so the first gradient is 2.
TEST(Optimizers, TakeTheStepsOfTheirDefinitions) {
  const auto adam = [](double decay) {
    const double first = 1 - 0.1 * decay - 0.1 * 2 / (2 + 1e-8);
    const double mean = (0.5 * 0.5 * 2 + 0.5 * 2 * first) / (1 - 0.5 * 0.5);
    const double squares = (0.9 * 0.1 * 4 + 0.1 * 4 * first * first) / (1 - 0.9 * 0.9);
    return first * (1 - 0.1 * decay) - 0.1 * mean / (std::sqrt(squares) + 1e-8);
  };
  const std::pair<Optimizer, double> cases[] = {
      {Sgd{.rate = 0.1}, 0.8 - 0.1 * 1.6},
      {Sgd{.rate = 0.1, .weight_decay = 1}, 0.7 * 0.7},
      {Momentum{.rate = 0.1, .momentum = 0.5, .weight_decay = 1}, 0.7 - 0.1 * (0.5 * 3 + 2.1)},
      {Adagrad{.rate = 0.1, .epsilon = 1, .weight_decay = 1}, 0.925 - 0.1 * 2.775 / (std::hypot(3, 2.775) + 1)},
      {Adam{.rate = 0.1, .beta1 = 0, .beta2 = 0, .epsilon = 1, .weight_decay = 1}, 0.925 - 0.1 * 2.775 / 3.775},
      {Momentum{.rate = 0.1, .momentum = 0.9, .weight_decay = 0.1}, 0.79 - 0.1 * (0.9 * 2.1 + 2.1 * 0.79)},
      {Momentum{.rate = 0.1, .momentum = 0.5}, 0.8 - 0.1 * (0.5 * 2 + 1.6)},
      {Adagrad{.rate = 0.1, .epsilon = 0}, 0.9 - 0.1 * 1.8 / std::hypot(2, 1.8)},
      {Adam{.rate = 0.1, .beta1 = 0.5, .beta2 = 0.9}, adam(0)},
      {AdamW{.rate = 0.1, .beta1 = 0.5, .beta2 = 0.9, .weight_decay = 2}, adam(2)},
  };
  Net net;
  net.add("Sqr", {"w"}, {"loss"});
  const Differentiated training = differentiate(net, {.losses = {"loss"}, .wrt = {"w"}});
  for (const auto& [optimizer, expected] : cases) {
    const Net step =
        std::visit([&](const auto& chosen) { return chosen.apply(training.net, training.gradients); }, optimizer);
    const Program program = compile(parse_net(to_text(step)), {});
    for (const bool planned : {false, true}) {
      for (const auto& [dtype, tolerance] : {std::pair(DType::kFloat32, 1e-6), {DType::kFloat64, 1e-14}}) {
        Workspace workspace;
        workspace.set("w", Tensor::full(dtype, {}, 1));
        for (int i = 0; i < 2; ++i) planned ? program.run(workspace) : run(step, workspace);
        EXPECT_NEAR(workspace.tensor("w").item<double>(), expected, tolerance) << "optimiser " << optimizer.index();
      }
    }
  }
}

TEST(Optimizers, KeepEveryDigitOfAClippingLimitInFloat64) {
  for (const UpdateOptions& options : {UpdateOptions{.clip_value = 0.3}, UpdateOptions{.clip_norm = 0.3}}) {
    const Net step = parse_net(to_text(Sgd{.rate = 0.1}.apply({}, {{"w", "g"}}, options)));
    const TensorMap inputs{{"w", Tensor::scalar(1.0)}, {"g", Tensor::scalar(2.0)}};
    EXPECT_NEAR(compiled(step, inputs, {"w"})["w"].item<double>(), 0.97, 1e-15);
  }
}

TEST(Optimizers, RefuseSettingsThatCannotWork) {
  const std::vector<Gradient> gradient{{"w", "g"}};
  EXPECT_TRUE(fails_with([&] { Sgd{.rate = -1}.apply({}, gradient); }, {"rate", "-1"}));
  EXPECT_TRUE(fails_with([&] { Adam{.beta2 = 1}.apply({}, gradient); }, {"beta2"}));
  EXPECT_TRUE(fails_with([&] { Sgd{}.apply({}, {{"w", "g"}, {"w", "g"}}); }, {"\"w\"", "twice"}));
}

TEST(Optimizers, ClipByValueAndThenByTheJointNorm) {
  const auto stepped = [](const UpdateOptions& options) {
    const Net step = Sgd{.rate = 1}.apply({}, {{"a", "da"}, {"b", "db"}}, options);
    const Tensor zero = floats({1}, {0});
    const TensorMap inputs{{"a", zero}, {"b", zero}, {"da", floats({1}, {-6})}, {"db", floats({1}, {20})}};
    TensorMap weights = compiled(step, inputs, {"a", "b"});
    return floats({2}, {weights["a"].item<float>(), weights["b"].item<float>()});
  };
  EXPECT_TRUE(is_close(stepped({.clip_value = 8}), floats({2}, {6, -8})));
  EXPECT_TRUE(is_close(stepped({.clip_value = 8, .clip_norm = 5}), floats({2}, {3, -4})));
  EXPECT_TRUE(is_close(stepped({.clip_norm = 21}), floats({2}, {6, -20})));
}

// Reads a table by rows and by bags, in a branch and in a loop.
Net table_net() {
  const auto look_up = [](Net& net) {
    net.add("Gather", {"table", "rows"}, {"found"});
    net.add("Mul", {"h", "found"}, {"h"});
  };
  Net net;
  net.add("SparseLengthsSum", {"table", "rows", "lengths"}, {"bags"});
  net.add("Mul", {"bags", "w"}, {"h"});
  net.add_if("c", look_up);
  net.add("ConstantFill", {}, {"i"}, {{"value", 0}, {"dtype", 10}});
  net.add_while(
      "go", [](Net& test) { test.add("LT", {"i", "trips"}, {"go"}); },
      [&](Net& body) {
        look_up(body);
        body.add("Increment", {"i"}, {"i"}).domain = "backflow";
      });
  return net;
}

std::string plan_text(const Net& net, const Workspace& workspace) {
  PlanSource source{.net = net, .inputs = workspace.names(), .stores = {"table", "w"}};
  std::vector<Type> types;
  types.reserve(source.inputs.size());
  for (const std::string& name : source.inputs) types.push_back(Type::of(*workspace.find(name)));
  return to_string(Plan(source, types, verify).graph());
}

TEST(Optimizers, GiveATableNoDenseGradientAndAgreeWithTheInterpreter) {
  const Differentiated training = differentiate(table_net(), {.losses = {"h"}, .wrt = {"table", "w"}});
  const Optimizer optimizers[] = {Sgd{.rate = 0.1},         Sgd{0.1, 0.5},
                                  Momentum{.rate = 0.1},    Adagrad{.rate = 0.1},
                                  Adagrad{0.1, 1e-10, 0.5}, AdamW{.rate = 0.1}};
  for (const Optimizer& optimizer : optimizers) {
    for (const UpdateOptions& options : {UpdateOptions{}, {.clip_value = 1, .clip_norm = 0.5}, {.lazy = {"table"}}}) {
      const Net step = std::visit(
          [&](const auto& chosen) { return chosen.apply(training.net, training.gradients, options); }, optimizer);
      const Program program = compile(step, {});
      std::array<Workspace, 2> both{Workspace(), Workspace()};
      for (Workspace& workspace : both) {
        workspace.set(
            {{"table", random_tensor({19, 5}, 1)}, {"w", random_tensor({5}, 2)}, {"lengths", ints({2, 0, 1})}});
        for (const int64_t i : {2, 0, 1, 3}) {
          workspace.set(
              {{"rows", ints({8 - i, 2 * i, 8 - i})}, {"c", Tensor::scalar(i % 2 == 1)}, {"trips", Tensor::scalar(i)}});
          &workspace == both.data() ? program.run(workspace) : run(step, workspace);
        }
      }
      const std::string text = plan_text(step, both[0]);
      EXPECT_EQ(text.find("Scatter"), std::string::npos) << text;
      for (const std::string& name : both[0].names()) {
        if (name == "go" || name == "i") continue;
        EXPECT_TRUE(is_close(both[0].tensor(name), both[1].tensor(name))) << name << " " << optimizer.index();
      }
    }
  }
}

// Row 0 has the gradient 2, by a repeated index, in the first step only.
TEST(Optimizers, MoveARowWithoutAGradientUnlessTheyAreLazy) {
  Net net;
  net.add("Gather", {"table", "rows"}, {"found"});
  const Differentiated training = differentiate(net, {.losses = {"found"}, .wrt = {"table"}});
  const auto trained = [&](const auto& optimizer, const UpdateOptions& options) {
    const Program program = compile(optimizer.apply(training.net, training.gradients, options), {});
    Workspace workspace;
    workspace.set("table", floats({3, 1}, {0, 0, 0}));
    for (const Tensor& rows : {ints({0, 0}), ints({1, 2})}) {
      workspace.set("rows", rows);
      const void* before = workspace.tensor("table").bytes();
      program.run(workspace);
      EXPECT_EQ(workspace.tensor("table").bytes(), before) << "the table was copied";
    }
    return workspace.tensor("table").to_vector<float>();
  };
  EXPECT_EQ(trained(Momentum{1, 0.5}, {}), (std::vector<float>{-3, -1, -1}));
  EXPECT_EQ(trained(Momentum{1, 0.5}, {.lazy = {"table"}}), (std::vector<float>{-2, -1, -1}));
  EXPECT_EQ(trained(Adagrad{.rate = 1}, {.clip_norm = 9}), (std::vector<float>{-1, -1, -1}));
  EXPECT_TRUE(fails_with([&] { trained(Adam{}, {.lazy = {"tabel"}}); }, {"\"tabel\"", "Did you mean \"table\""}));
}

}  // namespace
}  // namespace backflow::test
