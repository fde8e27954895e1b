// A Hessian-vector product through a While: differentiate, save, load, and differentiate again.
//
//   y = 1; while (y < limit) y *= a * b;
#include <backflow/backflow.h>

#include <cmath>
#include <cstdio>

namespace bf = backflow;

int main(int argc, char** argv) {
  const auto test = [](bf::Net& net) { net.add("LT", {"y", "limit"}, {"more"}); };
  bf::Net net;
  net.add("ConstantFill", {"a"}, {"y"}, {{"value", 1.0}});
  net.add_while("more", test, [](bf::Net& body) {
    body.add("Mul", {"y", "a"}, {"y"});
    body.add("Mul", {"y", "b"}, {"y"});
  });
  const char* path = argc > 1 ? argv[1] : "hessian_vector.pbtxt";
  bf::save_net(bf::differentiate(net, {.losses = {"y"}, .wrt = {"a", "b"}}).net, path);

  // With the gradient as the loss and v as its seed, the new gradient is H v.
  const auto [second, product] =
      bf::differentiate(bf::load_net(path), {.losses = {{"a_grad", "va"}, {"b_grad", "vb"}}, .wrt = {"a", "b"}});

  bf::Workspace workspace;
  workspace.set("a", bf::Tensor::scalar(2.0F));
  workspace.set("b", bf::Tensor::scalar(3.0F));
  workspace.set("limit", bf::Tensor::scalar(100.0F));
  workspace.set("va", bf::Tensor::scalar(1.0F));
  workspace.set("vb", bf::Tensor::scalar(-2.0F));
  bf::compile(second, {.fetch = {product[0].name, product[1].name}}).run(workspace);
  const auto first_row = workspace.tensor(product[0].name).item<double>();
  const auto second_row = workspace.tensor(product[1].name).item<double>();

  // Three trips: y = a^3 b^3, so H = [6 a b^3, 9 a^2 b^2; 9 a^2 b^2, 6 a^3 b] = [324, 324; 324, 144].
  std::printf("H v = (%g, %g), and by arithmetic (-324, 36)\n", first_row, second_row);
  return std::abs(first_row + 324) < 1e-3 && std::abs(second_row - 36) < 1e-3 ? 0 : 1;
}
