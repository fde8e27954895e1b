// Convolution, pooling and batch normalisation with the channels last.
#include <algorithm>
#include <cmath>

#include "kernels/nhwc/conv.h"
#include "kernels/nhwc/normalize.h"
#include "kernels/nhwc/pool.h"
#include "kernels/nhwc/winograd.h"
#include "kernels/pool.h"
#include "kernels/transpose.h"
#include "tests/kernels/windows.h"

namespace backflow::kernels {
namespace {

using namespace test;

/// Sums in float64, each with the scale that its error is measured against.
struct ExactSums {
  explicit ExactSums(size_t size) : values(size), scales(size) {}

  /// The largest error as a share of its scale. Where a sum is not finite, the result must be of the same kind.
  [[nodiscard]] double worst_error(std::span<const float> actual) const {
    double worst = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (actual[i] == values[i] || (std::isnan(actual[i]) && std::isnan(values[i]))) continue;
      const double error = std::abs(actual[i] - values[i]) / scales[i];
      worst = std::max(worst, std::isnan(error) ? INFINITY : error);
    }
    return worst;
  }

  std::vector<double> values, scales;
};

struct ConvTensors {
  explicit ConvTensors(const Conv& sizes)
      : c(sizes),
        x(random_floats(c.batch * c.height.input * c.width.input * c.in_channels)),
        w(random_floats(filter_of(c).size())),
        dy(random_floats(c.batch * c.height.output * c.width.output * c.out_channels)) {}

  Conv c;
  Floats x, w, dy;
};

/// By the definition. The scale of a sum is that of its terms' magnitudes, so no huge value outside a window counts.
struct ExactConv {
  explicit ExactConv(const ConvTensors& of)
      : y(of.dy.size()), dx(of.x.size()), dw(of.w.size()), dbias(of.c.out_channels) {
    const Conv& c = of.c;
    const FilterShape f = filter_of(c);
    const int64_t plane = c.height.input * c.width.input, pixels = c.height.output * c.width.output;
    const float *xs = of.x.data(), *ws = of.w.data();
    double* const sums[] = {y.values.data(), dx.values.data(), dw.values.data()};
    double* const scales[] = {y.scales.data(), dx.scales.data(), dw.scales.data()};
    for (int64_t pixel = 0; pixel < c.batch * pixels; ++pixel) {
      const std::vector<Tap> taps = taps_of(c.height, c.width, pixel % pixels).first;
      for (int64_t o = 0; o < f.outputs; ++o) {
        const int64_t yi = pixel * f.outputs + o;
        const double g = of.dy[yi];
        dbias.values[o] += g;
        dbias.scales[o] += std::abs(g);
        for (const Tap& tap : taps) {
          int64_t xi = (pixel / pixels * plane + tap.input) * c.in_channels + o * f.groups / f.outputs * f.inputs;
          for (int64_t wi = o * f.taps() + tap.index; wi < (o + 1) * f.inputs * f.window; wi += f.window, ++xi) {
            const double terms[] = {double{xs[xi]} * ws[wi], g * ws[wi], g * xs[xi]};
            const int64_t places[] = {yi, xi, wi};
            for (int i = 0; i < 3; ++i) {
              sums[i][places[i]] += terms[i];
              scales[i][places[i]] += terms[i] < 0 ? -terms[i] : terms[i];
            }
          }
        }
      }
    }
  }

  ExactSums y, dx, dw, dbias;
};

Floats in_order(const ConvTensors& of, FilterOrder order) {
  const FilterShape shape = filter_of(of.c);
  const Floats packed(packed_filter_size(shape, order)), restored(shape.size());
  pack_filter(shape, order, of.w.data(), packed.data());
  unpack_filter(shape, order, packed.data(), restored.data());
  EXPECT_TRUE(std::ranges::equal(restored, of.w));
  return packed.copy();
}

/// A random epilogue, which it also applies to the exact sums.
struct RandomEpilogue {
  RandomEpilogue(ExactSums& sums, int64_t channels)
      : bias(random_floats(channels)),
        addend(random_floats(std::ssize(sums.values))),
        gate(random_floats(std::ssize(sums.values))) {
    const auto perhaps = [](const Floats& operand) { return random_between(0, 1) == 0 ? operand.data() : nullptr; };
    steps = {perhaps(bias), perhaps(addend), random_between(0, 1) == 0, perhaps(gate)};
    for (size_t i = 0; i < addend.size(); ++i) {
      double& sum = sums.values[i];
      for (const double term :
           {steps.bias != nullptr ? bias[i % channels] : 0, steps.addend != nullptr ? addend[i] : 0}) {
        sum += term;
        sums.scales[i] += std::abs(term);
      }
      if ((steps.relu && sum < 0) || (steps.gate != nullptr && gate[i] <= 0)) sum = 0;
    }
  }

  Floats bias, addend, gate;
  ConvEpilogue steps;
};

void check_nhwc(const ConvTensors& of, double tolerance, bool has_finite_filter = true) {
  const Conv& c = of.c;
  SCOPED_TRACE(testing::Message() << c.batch << " x " << c.in_channels << " to " << c.out_channels << " / " << c.groups
                                  << "; " << describe(c.height) << "; " << describe(c.width));
  ExactConv exact(of);
  const RandomEpilogue after_y(exact.y, c.out_channels), after_dx(exact.dx, c.in_channels);
  on_every_target([&] {
    const Floats y(std::ssize(of.dy)), dx(std::ssize(of.x)), dw(std::ssize(of.w)), dbias(c.out_channels);
    const FilterOrder order = input_gradient_order(c);
    nhwc_conv(c, of.x.data(), in_order(of, FilterOrder::kForward).data(), after_y.steps, y.data());
    nhwc_conv_input_gradient(c, of.dy.data(), in_order(of, order).data(), order, after_dx.steps, dx.data());
    nhwc_conv_weight_gradient(c, of.x.data(), of.dy.data(), dw.data(), dbias.data());
    // The forward pass multiplies its padding, which the loops above leave out.
    if (has_finite_filter || c.height.pad_begin == 0) {
      EXPECT_LE(exact.y.worst_error(y), tolerance);
    }
    EXPECT_LE(exact.dx.worst_error(dx), tolerance);
    EXPECT_LE(exact.dw.worst_error(dw), tolerance);
    EXPECT_LE(exact.dbias.worst_error(dbias), tolerance);
  });
}

WindowAxis filled_axis(bool may_overhang) {
  for (;;) {
    if (const WindowAxis a = random_axis(may_overhang); a.input > 0 && a.output > 0) return a;
  }
}

constexpr double kDirectError = 5e-7, kWinogradError = 4e-6;

TEST(NhwcConv, MatchesLoopsForRandomGeometry) {
  for (int i = 0; i < 60; ++i) {
    const bool is_depthwise = i % 3 == 0;
    const int64_t groups = is_depthwise ? random_between(2, 70) : random_between(1, 2);
    const Conv c{random_between(1, 3),
                 is_depthwise ? groups : groups * random_between(1, 9),
                 is_depthwise ? groups : groups * random_between(1, 37),
                 groups,
                 i % 5 == 0 ? WindowAxis{} : filled_axis(false),
                 filled_axis(false)};
    check_nhwc(ConvTensors(c), kDirectError);
  }
}

TEST(NhwcConv, MatchesLoopsWhereInputsFillTheirPanels) {
  for (int i = 0; i < 16; ++i) {
    const int64_t groups = 1 + i % 2;
    check_nhwc(ConvTensors({2, groups * 64, groups * 3, groups, filled_axis(false), filled_axis(false)}), kDirectError);
  }
}

TEST(NhwcConv, MatchesLoopsAcrossBandsAndThreads) {
  check_nhwc(ConvTensors({2, 64, 5, 1, axis(15, 3, 2, 1), axis(21, 3, 2, 1)}), kDirectError);
  check_nhwc(ConvTensors({2, 64, 18, 1, axis(19, 1, 2), axis(22, 1, 2)}), kDirectError);
  check_nhwc(ConvTensors({1, 3, 9, 1, axis(45, 7, 2, 3), axis(37, 7, 2, 3)}), kDirectError);
  check_nhwc(ConvTensors({1, 7, 20, 1, {}, axis(901, 3, 2, 1)}), kDirectError);
  check_nhwc(ConvTensors({1, 128, 128, 128, axis(31, 3, 1, 1), axis(20, 3, 1, 1)}), kDirectError);
  check_nhwc(ConvTensors({1, 70, 270, 1, axis(4, 3, 2, 1), axis(3, 3, 2, 1)}), kDirectError);
}

ConvTensors for_winograd(int64_t batch, int64_t inputs, int64_t outputs, int64_t height, int64_t width,
                         int64_t pad = 1) {
  const Conv c{batch, inputs, outputs, 1, axis(height, 3, 1, pad), axis(width, 3, 1, pad)};
  EXPECT_TRUE(winograd_pays(c));
  EXPECT_EQ(input_gradient_order(c), FilterOrder::kFlipped);
  return ConvTensors(c);
}

/// How many pixels of y Winograd's kernel leaves to the direct one.
int64_t pixels_left_out(const ConvTensors& of) {
  const Floats y(std::ssize(of.dy));
  std::vector<uint8_t> flags(y.size() / of.c.out_channels);
  EXPECT_TRUE(winograd_conv(of.c, of.x.data(), in_order(of, FilterOrder::kForward).data(), {}, y.data(), flags.data()));
  return std::ranges::count(flags, 1);
}

TEST(Winograd, StaysWithinItsBound) {
  for (const ConvTensors& of :
       {for_winograd(1, 80, 48, 7, 11), for_winograd(1, 32, 80, 10, 14, 0), for_winograd(2, 32, 32, 8, 8, 2)}) {
    EXPECT_EQ(pixels_left_out(of), 0);
    check_nhwc(of, kWinogradError);
  }
}

TEST(Winograd, TakesManyTilesInRuns) { check_nhwc(for_winograd(1, 16, 16, 44, 48), kWinogradError); }

TEST(Winograd, KeepsWhatIsHugeOrNotFiniteInsideItsWindows) {
  for (const float poison : {NAN, INFINITY, 1e9F, 1e37F}) {
    const ConvTensors of = for_winograd(1, 32, 32, 8, 12);
    of.x[(5 * 12 + 5) * 32 + 3] = poison;
    EXPECT_EQ(pixels_left_out(of), 16);
    check_nhwc(of, kWinogradError);
    of.x[(5 * 12 + 5) * 32 + 3] = 0;
    of.dy[(6 * 12 + 4) * 32 + 30] = poison;
    check_nhwc(of, kWinogradError);
  }
}

TEST(Winograd, GivesExactZerosForWindowsOfZeros) {
  const ConvTensors of = for_winograd(1, 32, 32, 12, 12);
  std::fill_n(of.x.data(), 6 * 12 * 32, 0);
  std::fill_n(of.dy.data(), 7 * 12 * 32, 0);
  EXPECT_EQ(pixels_left_out(of), 48);
  check_nhwc(of, kWinogradError);
}

TEST(Winograd, KeepsAnInfiniteWeightToItsOwnTerms) {
  for (const ConvTensors& of : {for_winograd(1, 32, 32, 10, 14, 0), for_winograd(1, 32, 32, 8, 12),
                                ConvTensors({1, 6, 8, 2, axis(6, 3, 1, 1), axis(5, 3, 1, 1)}),
                                ConvTensors({1, 9, 9, 9, axis(6, 3, 1, 1), axis(5, 3, 1, 1)})}) {
    of.w[18] = INFINITY;
    check_nhwc(of, kDirectError, false);
  }
}

/// [batch, pixels, channels] from [batch, channels, pixels], in float64.
std::vector<double> with_channels_last(const NhwcPool& pool, const Floats& planes) {
  const Floats moved(std::ssize(planes));
  transpose(pool.batch, pool.channels, std::ssize(planes) / pool.batch / pool.channels, planes.data(), moved.data());
  return {moved.begin(), moved.end()};
}

TEST(NhwcPool, GivesWhatThePlanarKernelsGive) {
  for (int i = 0; i < 60; ++i) {
    const NhwcPool pool = i == 1   ? NhwcPool{3, 19, axis(24, 2, 2), axis(22, 2, 2)}
                          : i == 0 ? NhwcPool{3, 40, axis(33, 3, 2, 1), axis(30, 3, 2, 1)}
                                   : NhwcPool{random_between(1, 3), random_between(1, 35),
                                              i % 5 == 0 ? WindowAxis{} : filled_axis(true), filled_axis(true)};
    SCOPED_TRACE(describe(pool.height) << "; " << describe(pool.width));
    const Pool planar{pool.batch * pool.channels, pool.height, pool.width};
    const int64_t pixels = pool.batch * pool.height.output * pool.width.output;
    const Floats x = random_floats(planar.planes * pool.height.input * pool.width.input);
    const Floats dy = random_floats(pixels * pool.channels), y(std::ssize(dy)), dx(std::ssize(x));
    for (float& v : x) v = v > 0.9F ? NAN : v < -0.5F ? -INFINITY : std::round(v * 4);
    const std::vector<double> moved_x = with_channels_last(pool, x), moved_dy = with_channels_last(pool, dy);
    const Floats last_x(std::vector<float>(moved_x.begin(), moved_x.end()));
    const Floats last_dy(std::vector<float>(moved_dy.begin(), moved_dy.end()));
    on_every_target([&] {
      const Floats got_y(std::ssize(y)), got_dx(std::ssize(dx));
      std::vector<uint8_t> winners(pixels * winners_per_pixel(pool.channels));
      const auto compare = [&] {
        EXPECT_TRUE(close_to(got_y, with_channels_last(pool, y), 1e-6));
        EXPECT_TRUE(close_to(got_dx, with_channels_last(pool, dx), 1e-6));
      };
      max_pool(planar, x.data(), y.data());
      max_pool_gradient(planar, x.data(), dy.data(), dx.data());
      nhwc_max_pool(pool, last_x.data(), got_y.data(), winners.data());
      nhwc_max_pool_gradient(pool, last_dy.data(), winners.data(), got_dx.data());
      compare();
      average_pool(planar, i % 2 == 0, x.data(), y.data());
      average_pool_gradient(planar, i % 2 == 0, dy.data(), dx.data());
      nhwc_average_pool(pool, i % 2 == 0, last_x.data(), got_y.data());
      nhwc_average_pool_gradient(pool, i % 2 == 0, last_dy.data(), got_dx.data());
      compare();
    });
  }
}

void check_normalization(const ChannelColumns& size, double epsilon, const Floats& x) {
  const auto [rows, channels] = size;
  const Floats scale = random_floats(channels), bias = random_floats(channels), dy = random_floats(rows * channels);
  std::vector<double> y(x.size()), dx(x.size()), dbias(channels), dscale(channels), deviations(channels);
  for (int64_t c = 0; c < channels; ++c) {
    double mean = 0, variance = 0;
    for (int64_t i = c; i < rows * channels; i += channels) mean += x[i];
    mean /= rows;
    for (int64_t i = c; i < rows * channels; i += channels) variance += (x[i] - mean) * (x[i] - mean) / rows;
    deviations[c] = std::sqrt(variance + epsilon);
    const auto normalized = [&](int64_t i) { return (x[i] - mean) / deviations[c]; };
    for (int64_t i = c; i < rows * channels; i += channels) {
      y[i] = std::max(normalized(i) * scale[c] + bias[c], 0.0);
      dx[i] = y[i] > 0 ? dy[i] : 0;
      dbias[c] += dx[i];
      dscale[c] += dx[i] * normalized(i);
    }
    for (int64_t i = c; i < rows * channels; i += channels)
      dx[i] = (dx[i] - (dbias[c] + normalized(i) * dscale[c]) / rows) * scale[c];
  }
  on_every_target([&] {
    const Floats moments(kMomentRows * size.channels), mean(size.channels), variance(size.channels),
        factor(size.channels), got_y(std::ssize(x)), got_dx = dy.copy(), got_dbias(size.channels),
                                                     got_dscale(size.channels);
    channel_moments(size, epsilon, x.data(), moments.data(), mean.data(), variance.data(), factor.data());
    const Normalization of{x.data(), moments.data(), scale.data(), bias.data()};
    apply_normalization(size, of, nullptr, true, got_y.data());
    normalization_sums(size, of, dy.data(), got_dbias.data(), got_dscale.data());
    normalization_gradient(size, of, got_dx.data(), got_dbias.data(), got_dscale.data(), got_dx.data());
    for (size_t i = 0; i < x.size(); ++i) got_dx[i] *= deviations[i % size.channels];
    EXPECT_TRUE(close_to(got_y, y, 2e-6));
    EXPECT_TRUE(close_to(got_dbias, dbias, 2e-5));
    EXPECT_TRUE(close_to(got_dscale, dscale, 2e-5));
    EXPECT_TRUE(close_to(got_dx, dx, 2e-6));
  });
}

TEST(NhwcNormalization, MatchesLoops) {
  for (const ChannelColumns size : {ChannelColumns{1, 5}, {7, 16}, {300, 37}, {2001, 35}})
    check_normalization(size, 1e-5, random_floats(size.rows * size.channels));
}

TEST(NhwcNormalization, KeepsItsDigitsAtAnyMeanAndScale) {
  constexpr int64_t kRows = 2000, kChannels = 5;
  const Floats x = random_floats(kRows * kChannels);
  for (int64_t i = 0; i < kRows * kChannels; i += kChannels) {
    x[i] += 1e6F;
    x[i + 1] *= 1e25F;
    x[i + 2] *= 1e-25F;
    if (i / kChannels % 3 == 0 && i / kChannels <= 48) x[i + 3] += 1e4F;  // The rows from which the means are guessed.
  }
  check_normalization({kRows, kChannels}, 0, x);
}

}  // namespace
}  // namespace backflow::kernels
