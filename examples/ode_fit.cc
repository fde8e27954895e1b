// Fits the Lotka-Volterra equations to the hare and lynx pelts that the Hudson's Bay Company collected from 1900 to
// 1920, by gradients through a solver that chooses its own steps. All of it is in float64.
//
//   ode_fit [STEPS]
#include <backflow/backflow.h>

#include <cmath>
#include <cstdio>

namespace bf = backflow;
using bf::Array;

// In thousands, a year to a pair, as in hudson-bay-lynx-hare.csv of Stan's example models.
const std::vector<double> kPelts{30.0, 4.0,  47.2, 6.1,  70.2, 9.8,  77.4, 35.2, 36.3, 59.4, 20.6, 41.7, 18.1, 19.0,
                                 21.4, 13.0, 22.0, 8.3,  25.4, 9.1,  27.1, 7.4,  40.3, 8.0,  57.0, 12.3, 76.6, 19.5,
                                 52.3, 45.7, 19.5, 51.1, 11.2, 29.7, 7.6,  15.8, 14.6, 9.7,  16.2, 10.1, 24.7, 8.6};

// Takes y' = slope(y) one unit of time on, by the Bogacki-Shampine pair of orders 3 and 2.
template <class Slope>
Array advance(const Slope& slope, const Array& start) {
  struct State {
    auto fields() { return std::tie(y, left, step); }
    Array y, left, step;
  };
  const auto attempt = [&](const State& now) {
    const Array h = minimum(now.step, now.left);
    const Array k1 = slope(now.y);
    const Array k2 = slope(now.y + h / 2 * k1);
    const Array k3 = slope(now.y + h * 3 / 4 * k2);
    const Array y = now.y + h / 9 * (2 * k1 + 3 * k2 + 4 * k3);
    const Array error = stop_gradient(amax(abs(h / 72 * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(y))))) / 1e-5;
    const Array step = h * minimum(0.9 * pow(error, -1.0 / 3), 4);
    return bf::cond(
        error <= 1, [&] { return State{y, now.left - h, step}; }, [&] { return State{now.y, now.left, step}; });
  };
  return bf::while_loop([](const State& now) { return now.left > 0; }, attempt, State{start, 1.0, 0.2}).y;
}

int main(int argc, char** argv) try {
  const int steps = argc > 1 ? std::stoi(argv[1]) : 600;
  const Array observed = log(reshape(bf::as_tensor(kPelts), {-1, 2}));
  // Logarithms keep the rates and the populations positive.
  const bf::Parameter rates("rates", log(bf::as_tensor({0.7, 0.035, 0.7, 0.02}, bf::DType::kFloat64)).tensor());
  const bf::Parameter first("first", observed[0].tensor());

  const auto loss = [&] {
    const Array r = exp(rates);
    const auto slope = [&](const Array& y) { return bf::stack({r[0] - r[1] * exp(y[1]), r[3] * exp(y[0]) - r[2]}); };
    const auto year = [&](const Array& y, const Array& seen) { return std::pair(advance(slope, y), y - seen); };
    const Array residuals = bf::scan(year, first, observed).second;
    return mean(residuals * residuals);
  };
  const auto gradients = bf::jit(bf::grad(loss, {rates, first}));
  bf::nn::Updater update({rates, first}, bf::Adam{.rate = 0.01});
  for (int step = 0; step < steps; ++step) update(gradients());

  const std::vector<double> r = exp(rates).tensor().to_vector<double>();
  const double error = sqrt(loss()).item<double>();
  const double baseline = sqrt(mean(pow(observed - mean(observed, {0}), 2))).item<double>();
  std::printf("hares' = (%.3f - %.4f lynx) hares,  lynx' = (%.4f hares - %.3f) lynx\n", r[0], r[1], r[3], r[2]);
  std::printf("root mean square error of the logarithms: %.3f; of constant populations: %.3f\n", error, baseline);
  return error < baseline / 2 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
