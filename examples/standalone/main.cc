// Trains a model with a loop in it, and exits with 0 only if it has learned. The task is to turn points about the
// origin some number of times, by an angle that the model is never told. It is tested on more turns than it trained on.
#include <backflow/backflow.h>

#include <cmath>
#include <cstdio>

namespace bf = backflow;
namespace nn = backflow::nn;
using bf::Array;

struct Turner : nn::Module<Turner> {
  nn::Linear turn = add("turn", nn::Linear(2, 2));

  Array forward(const Array& points, const Array& turns) const {
    const auto goes_on = [&](const auto& state) { return state.first < turns; };
    const auto body = [&](const auto& state) { return std::pair(state.first + 1, turn(state.second)); };
    return bf::while_loop(goes_on, body, std::pair(0, points)).second;
  }
};

Array turned(const Array& points, int turns) {
  const double angle = 0.4 * turns;
  return matmul(points,
                reshape(bf::as_tensor({std::cos(angle), std::sin(angle), -std::sin(angle), std::cos(angle)}), {2, 2}));
}

int main() try {
  const Turner model;
  const auto loss = [&](const Array& points, const Array& turns, const Array& wanted) {
    const Array miss = model(points, turns) - wanted;
    return mean(miss * miss);
  };
  const Array held_out = bf::random_normal({256, 2});
  const auto test = [&] { return loss(held_out, 10, turned(held_out, 10)).item<double>(); };
  const double before = test();

  const auto gradients = bf::jit(bf::grad(loss, model.parameters()));
  nn::Updater update(model.parameters(), bf::Adam{.rate = 0.02});
  for (int step = 0; step < 600; ++step) {
    const Array points = bf::random_normal({32, 2});
    const int turns = 1 + step % 3;
    update(gradients(points, turns, turned(points, turns)));
  }

  const double after = test();
  std::printf("squared error after 10 turns: %.2g before training, %.2g after\n", before, after);
  return after < before / 1000 ? 0 : 1;
} catch (const bf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
