#include "kernels/optimizers.h"

#include <cmath>

#include "tests/kernels/harness.h"

namespace backflow::kernels {
namespace {

using namespace test;

template <class T>
class Optimizers : public testing::Test {};
TYPED_TEST_SUITE(Optimizers, BothFloats);

TYPED_TEST(Optimizers, MatchTheirFormulas) {
  using T = TypeParam;
  const AdamStep s{.rate = T(0.1),
                   .beta1 = T(0.9),
                   .beta2 = T(0.99),
                   .epsilon = T(1e-3),
                   .weight_decay = T(0.2),
                   .correction1 = T(0.3),
                   .correction2 = T(0.05)};
  for (const int64_t n : {0, 1, 37, 70001}) {
    const Reals<T> g = random_floats<T>(n), m = random_floats<T>(n), v = random_floats<T>(n), w = random_floats<T>(n);
    if (n > 1) g[1] = NAN;
    std::vector<double> sgd(n), velocity(n), momentum(n), mean(n), square(n), adam(n);
    for (int64_t i = 0; i < n; ++i) {
      const double gradient = g[i];
      v[i] = std::abs(v[i]);
      sgd[i] = w[i] - s.rate * gradient;
      velocity[i] = s.beta1 * m[i] + gradient;
      momentum[i] = w[i] - s.rate * velocity[i];
      mean[i] = s.beta1 * m[i] + (1 - s.beta1) * gradient;
      square[i] = s.beta2 * v[i] + (1 - s.beta2) * gradient * gradient;
      adam[i] = w[i] * (1.0 - s.rate * s.weight_decay) -
                s.rate * mean[i] / s.correction1 / (std::sqrt(square[i] / s.correction2) + s.epsilon);
    }
    on_every_target([&] {
      const Reals<T> w1 = w.copy(), w2 = w.copy(), w3 = w.copy(), m2 = m.copy(), m3 = m.copy(), v3 = v.copy();
      sgd_update(n, s.rate, g.data(), w1.data());
      momentum_update(n, s.rate, s.beta1, g.data(), m2.data(), w2.data());
      adam_update(n, s, g.data(), m3.data(), v3.data(), w3.data());
      EXPECT_TRUE(close_to(w1, sgd, in_precision_of<T>(1e-6)));
      EXPECT_TRUE(close_to(m2, velocity, in_precision_of<T>(1e-6)));
      EXPECT_TRUE(close_to(w2, momentum, in_precision_of<T>(1e-6)));
      EXPECT_TRUE(close_to(m3, mean, in_precision_of<T>(1e-6)));
      EXPECT_TRUE(close_to(v3, square, in_precision_of<T>(1e-6)));
      EXPECT_TRUE(close_to(w3, adam, in_precision_of<T>(1e-6)));
    });
  }
}

TYPED_TEST(Optimizers, DecayingMomentsSkipTheDenormals) {
  using T = TypeParam;
  on_every_target([] {
    const T g = 0;
    T velocity = 1, mean = 1, square = 1, w = 0;
    for (int step = 0; step < (sizeof(T) == 4 ? 1000 : 8000); ++step) {
      momentum_update(1, T(0.1), T(0.9), &g, &velocity, &w);
      adam_update(1, {.rate = T(0.1), .beta1 = T(0.9), .beta2 = T(0.9), .epsilon = T(1e-8)}, &g, &mean, &square, &w);
      for (const T moment : {velocity, mean, square}) ASSERT_NE(std::fpclassify(moment), FP_SUBNORMAL);
    }
    EXPECT_EQ(velocity + mean + square, 0);
  });
}

}  // namespace
}  // namespace backflow::kernels
