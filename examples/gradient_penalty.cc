// Trains a loss that holds a gradient. The model is a loop, y = w^3 x, and the loss is (y - 10)^2 + 4 (dy/dx - 1)^2.
#include <backflow/backflow.h>

#include <cmath>
#include <cstdio>

namespace bf = backflow;

int main() {
  const auto test = [](bf::Net& net) { net.add("LT", {"i", "trips"}, {"more"}); };
  bf::Net model;
  model.add("Copy", {"x"}, {"y"});
  model.add("ConstantFill", {"trips"}, {"i"}, {{"value", 0.0}});
  model.add_while("more", test, [](bf::Net& body) {
    body.add("Mul", {"y", "w"}, {"y"});
    body.add("Add", {"i", "one"}, {"i"});
  });

  // The slope is a blob like any other, so more operators can read it.
  auto [net, slope] = bf::differentiate(model, {.losses = {"y"}, .wrt = {"x"}});
  net.add("Sub", {"y", "target"}, {"miss"});
  net.add("Sub", {slope[0].name, "one"}, {"excess"});
  net.add("Sqr", {"miss"}, {"error"});
  net.add("Sqr", {"excess"}, {"penalty"});
  auto [step, gradients] = bf::differentiate(net, {.losses = {"error", {"penalty", "strength"}}, .wrt = {"w"}});
  step.add("WeightedSum", {"w", "one", gradients[0].name, "minus_rate"}, {"w"});

  bf::Workspace workspace;
  const std::pair<const char*, float> inputs[] = {{"x", 2},       {"w", 1},        {"trips", 3},          {"one", 1},
                                                  {"target", 10}, {"strength", 4}, {"minus_rate", -0.001}};
  for (const auto& [name, value] : inputs) workspace.set(name, bf::Tensor::from<float>({1}, {value}));
  const bf::Program program = bf::compile(step, {});
  for (int i = 0; i < 100; ++i) program.run(workspace);

  // With s = w^3 the loss is (2 s - 10)^2 + 4 (s - 1)^2, which is least at s = 3. Without the penalty s would be 5.
  const auto w = workspace.tensor("w").item<double>();
  std::printf("w = %.5f, and by arithmetic %.5f\n", w, std::cbrt(3.0));
  return std::abs(w - std::cbrt(3.0)) < 1e-4 ? 0 : 1;
}
