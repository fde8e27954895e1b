// Convolution and pooling.
#include <algorithm>
#include <cmath>

#include "kernels/conv.h"
#include "kernels/pool.h"
#include "tests/kernels/windows.h"

namespace backflow::kernels {
namespace {

using namespace test;

/// With `poison`, x and dy each hold a NaN, which must reach only what depends on it.
void check_conv(const Conv& c, bool poison = false) {
  SCOPED_TRACE(testing::Message() << c.batch << " images, " << c.in_channels << " to " << c.out_channels
                                  << " channels in " << c.groups << " groups; " << describe(c.height) << "; "
                                  << describe(c.width));
  const int64_t plane = c.height.input * c.width.input, pixels = c.height.output * c.width.output;
  const int64_t inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups,
                window = c.height.kernel * c.width.kernel;
  const Floats x = random_floats(c.batch * c.in_channels * plane), w = random_floats(c.out_channels * inputs * window);
  const Floats bias = random_floats(c.out_channels), dy = random_floats(c.batch * c.out_channels * pixels);
  if (poison) x[plane / 2] = dy[pixels / 2] = NAN;
  const bool has_bias = random_between(0, 1) == 0;

  std::vector<double> y(dy.size()), dx(x.size()), dw(w.size()), dbias(bias.size());
  const float *xs = x.data(), *ws = w.data();
  double *dxs = dx.data(), *dws = dw.data();
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    const std::vector<Tap> taps = taps_of(c.height, c.width, pixel).first;
    for (int64_t map = 0; map < c.batch * c.out_channels; ++map) {
      const int64_t o = map % c.out_channels;
      const double gradient = dy[map * pixels + pixel];
      double sum = has_bias ? bias[o] : 0;
      for (const Tap& tap : taps) {
        int64_t xi = map / outputs * inputs * plane + tap.input, wi = o * inputs * window + tap.index;
        for (int64_t i = 0; i < inputs; ++i, xi += plane, wi += window) {
          sum += double{xs[xi]} * ws[wi];
          dxs[xi] += gradient * ws[wi];
          dws[wi] += gradient * xs[xi];
        }
      }
      y[map * pixels + pixel] = sum;
      dbias[o] += gradient;
    }
  }
  const auto tolerance = [](int64_t terms) { return 1e-6 + 5e-8 * static_cast<double>(terms); };
  on_every_target([&] {
    const Floats got_y(std::ssize(y)), got_dx(std::ssize(x)), got_dw(std::ssize(w)), got_dbias(c.out_channels);
    conv_forward(c, x.data(), w.data(), has_bias ? bias.data() : nullptr, got_y.data());
    conv_input_gradient(c, dy.data(), w.data(), got_dx.data());
    conv_weight_gradient(c, x.data(), dy.data(), got_dw.data(), has_bias ? got_dbias.data() : nullptr);
    EXPECT_TRUE(close_to(got_y, y, tolerance(inputs * window)));
    EXPECT_TRUE(close_to(got_dx, dx, tolerance(outputs * window)));
    EXPECT_TRUE(close_to(got_dw, dw, tolerance(c.batch * pixels)));
    EXPECT_TRUE(!has_bias || close_to(got_dbias, dbias, tolerance(c.batch * pixels)));
  });
}

TEST(Conv, MatchesLoopsForRandomGeometry) {
  for (int i = 0; i < 200; ++i) {
    const bool narrow = i % 4 == 0;
    const int64_t groups = narrow ? random_between(3, 20) : random_between(1, 2);
    check_conv({random_between(0, 3), groups * random_between(0, narrow ? 2 : 9),
                groups * random_between(0, narrow ? 2 : 37), groups, random_axis(false), random_axis(false)});
  }
}

TEST(Conv, MatchesLoopsAcrossBlocksAndThreads) {
  check_conv({5, 1, 16, 1, axis(28, 5), axis(28, 5)});
  check_conv({3, 16, 32, 1, axis(12, 5), axis(12, 5)});
  check_conv({1, 10, 140, 2, axis(17, 3, 1, 1), axis(15, 3, 1, 1)});
  check_conv({3, 6, 70, 1, axis(33, 3, 2, 1), axis(29, 3, 2, 1)});
  check_conv({2, 101, 19, 1, axis(5, 3, 1, 1), axis(6, 3, 1, 1)});
  check_conv({2, 7, 900, 1, axis(5, 1), axis(5, 1)});
  check_conv({3, 37, 37, 37, axis(15, 3, 1, 1), axis(15, 3, 1, 1)});
}

TEST(Conv, MatchesLoopsWithWindowsOfOnePixel) {
  for (int i = 0; i < 12; ++i) {
    const int64_t groups = 1 + i % 2, stride = 1 + i / 6;
    check_conv(
        {1 + i % 3, groups * 21, groups * 19, groups, axis(12 * stride, 1, stride), axis(11 * stride, 1, stride)});
  }
}

TEST(Conv, KeepsNanInsideItsWindows) {
  check_conv({2, 3, 5, 1, axis(9, 3), axis(9, 3)}, true);
  check_conv({2, 6, 6, 6, axis(9, 3), axis(9, 3)}, true);
}

void check_pool(const Pool& p) {
  SCOPED_TRACE(testing::Message() << p.planes << " planes; " << describe(p.height) << "; " << describe(p.width));
  const int64_t plane = p.height.input * p.width.input, pixels = p.height.output * p.width.output;
  const Floats x = random_floats(p.planes * plane), dy = random_floats(p.planes * pixels);
  for (float& value : x) value = value > 0.95f ? NAN : value < -0.9f ? -INFINITY : std::round(value * 3);  // Many ties.
  const bool count_padding = random_between(0, 1) == 0, through_relu = random_between(0, 1) == 0;

  std::vector<double> most(dy.size(), -INFINITY), mean(dy.size()), most_dx(x.size()), mean_dx(x.size());
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    const auto [taps, padded] = taps_of(p.height, p.width, pixel);
    const auto divisor = static_cast<double>(count_padding ? padded : std::ssize(taps));
    for (int64_t i = 0; i < p.planes && !taps.empty(); ++i) {
      const int64_t out = i * pixels + pixel;
      int64_t best = i * plane + taps[0].input;
      for (const Tap& tap : taps) {
        const int64_t in = i * plane + tap.input;
        if (!std::isnan(x[best]) && (std::isnan(x[in]) || x[in] > x[best])) best = in;
        mean[out] += x[in] / divisor;
        mean_dx[in] += dy[out] / divisor;
      }
      most[out] = x[best];
      if (!through_relu || x[best] > 0) most_dx[best] += dy[out];
    }
  }
  on_every_target([&] {
    const Floats y1(std::ssize(dy)), y2(std::ssize(dy)), dx1(std::ssize(x)), dx2(std::ssize(x));
    max_pool(p, x.data(), y1.data());
    max_pool_gradient(p, x.data(), dy.data(), dx1.data(), through_relu);
    average_pool(p, count_padding, x.data(), y2.data());
    average_pool_gradient(p, count_padding, dy.data(), dx2.data());
    EXPECT_TRUE(close_to(y1, most, 0));
    EXPECT_TRUE(close_to(dx1, most_dx, 1e-6));
    EXPECT_TRUE(close_to(y2, mean, 1e-6));
    EXPECT_TRUE(close_to(dx2, mean_dx, 1e-6));
  });
}

TEST(Pool, MatchesLoopsForRandomGeometry) {
  for (int i = 0; i < 200; ++i) check_pool({random_between(0, 19), random_axis(true), random_axis(true)});
  check_pool({70, axis(23, 3, 2, 1), axis(25, 3, 2, 1)});
}

TEST(Pool, MatchesLoopsForTwoByTwo) {
  for (int64_t width = 2; width < 70; ++width) check_pool({3, axis(random_between(2, 7), 2, 2), axis(width, 2, 2)});
  check_pool({121, axis(24, 2, 2), axis(24, 2, 2)});
}

}  // namespace
}  // namespace backflow::kernels
