#include <cmath>

#include "kernels/normalize.h"
#include "tests/kernels/harness.h"

namespace backflow::test {
namespace {

void check_rows(const kernels::NormalizedRows& rows, bool has_bias) {
  SCOPED_TRACE(testing::Message() << rows.count << " by " << rows.width);
  constexpr float kEpsilon = 0.01F;
  const int64_t n = rows.width;
  const int64_t size = rows.count * n;
  Floats x = random_floats(size);
  for (float& element : x) element += 3;
  const Floats dy = random_floats(size), scale = random_floats(n), bias = random_floats(n);
  std::vector<double> y(size), mean(rows.count), factor(rows.count), dx(size), dscale(n), dbias(n);
  for (int64_t r = 0; r < rows.count; ++r) {
    const auto average = [&](auto term) {
      double total = 0;
      for (int64_t i = 0; i < n; ++i) total += term(r * n + i);
      return total / static_cast<double>(n);
    };
    if (rows.centred) mean[r] = average([&](int64_t i) { return x[i]; });
    factor[r] = 1 / std::sqrt(average([&](int64_t i) { return std::pow(x[i] - mean[r], 2); }) + kEpsilon);
    const auto unit = [&](int64_t i) { return (x[i] - mean[r]) * factor[r]; };
    const double level = rows.centred ? average([&](int64_t i) { return dy[i] * scale[i % n]; }) : 0;
    const double slope = average([&](int64_t i) { return dy[i] * scale[i % n] * unit(i); });
    for (int64_t i = r * n; i < (r + 1) * n; ++i) {
      y[i] = unit(i) * scale[i % n] + (has_bias ? bias[i % n] : 0);
      dx[i] = factor[r] * (dy[i] * scale[i % n] - level - unit(i) * slope);
      dscale[i % n] += dy[i] * unit(i);
      dbias[i % n] += dy[i];
    }
  }
  on_every_target([&] {
    const Floats fast_y(size), fast_mean(rows.count), fast_factor(rows.count), fast_dx(size), fast_dscale(n),
        fast_dbias(n);
    kernels::layer_norm(rows, kEpsilon, x.data(), scale.data(), has_bias ? bias.data() : nullptr, fast_y.data(),
                        fast_mean.data(), fast_factor.data());
    kernels::layer_norm_gradient(rows, {dy.data(), x.data(), scale.data(), fast_mean.data(), fast_factor.data()},
                                 fast_dx.data(), fast_dscale.data(), has_bias ? fast_dbias.data() : nullptr);
    EXPECT_TRUE(close_to(fast_y, y, 1e-5));
    EXPECT_TRUE(close_to(fast_mean, mean, 1e-6));
    EXPECT_TRUE(close_to(fast_factor, factor, 1e-5));
    EXPECT_TRUE(close_to(fast_dx, dx, 1e-5));
    EXPECT_TRUE(close_to(fast_dscale, dscale, 1e-4));
    EXPECT_TRUE(!has_bias || close_to(fast_dbias, dbias, 1e-4));
  });
}

TEST(LayerNorm, AgreesWithArithmeticInFloat64) {
  for (int64_t width = 1; width < 50; width += 3)
    check_rows({random_between(1, 20), width, width % 4 != 0}, width % 5 != 0);
  check_rows({601, 37, true}, true);    // Several blocks of rows on each of two threads.
  check_rows({5, 4099, false}, false);  // Several blocks of columns.
}

}  // namespace
}  // namespace backflow::test
