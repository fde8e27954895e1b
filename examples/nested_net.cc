// Builds a net with a branch inside a loop, differentiates it, runs it, and saves it.
//
//   while (y < limit) y = y < knee ? y * w : y + w;
#include <backflow/backflow.h>

#include <cstdio>

namespace bf = backflow;

int main(int argc, char** argv) {
  const auto test = [](bf::Net& net) { net.add("LT", {"y", "limit"}, {"more"}); };
  const auto multiply = [](bf::Net& net) { net.add("Mul", {"y", "w"}, {"y"}); };
  const auto add = [](bf::Net& net) { net.add("Add", {"y", "w"}, {"y"}); };

  bf::Net net;
  net.add("Copy", {"x"}, {"y"});
  net.add_while("more", test, [&](bf::Net& body) {
    body.add("LT", {"y", "knee"}, {"small"});
    body.add_if("small", multiply, add);
  });
  const auto [training, gradients] = bf::differentiate(net, {.losses = {"y"}, .wrt = {"w"}});

  bf::Workspace workspace;
  workspace.set("x", bf::Tensor::scalar(1.0F));
  workspace.set("w", bf::Tensor::scalar(2.0F));
  workspace.set("knee", bf::Tensor::scalar(5.0F));
  workspace.set("limit", bf::Tensor::scalar(11.0F));
  bf::compile(training, {.fetch = {"y", gradients[0].name}}).run(workspace);

  // Three products and two sums: y = x w^3 + 2 w = 12, and dy/dw = 3 x w^2 + 2 = 14.
  std::printf("y = %g, dy/dw = %g\n", workspace.tensor("y").item<double>(),
              workspace.tensor(gradients[0].name).item<double>());
  bf::save_net(training, argc > 1 ? argv[1] : "nested_net.pbtxt");
}
