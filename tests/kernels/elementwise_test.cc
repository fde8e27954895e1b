#include "kernels/elementwise.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/optimizers.h"
#include "ops/primitives.h"
#include "ops/registry.h"
#include "tests/kernels/harness.h"
#include "tests/support/errors.h"

namespace backflow::kernels {
namespace {

using namespace test;

std::vector<const Primitive*> vectorized_primitives() {
  std::vector<const Primitive*> primitives;
  for (const OperatorType* type : operator_types(kPrimitiveDomain)) {
    if (type->primitive->vector != nullptr) primitives.push_back(type->primitive);
  }
  return primitives;
}

// A primitive on vectors of one length, by each of its two kernels.
struct Applied {
  std::vector<double> by_reference(const Floats& x, const Floats& y) const {
    const auto wide = [](const Floats& given) {
      return Tensor::from({std::ssize(given)}, std::vector<double>(given.begin(), given.end()));
    };
    const std::array<Blob, 2> inputs{wide(x), wide(y)};
    const Type type = Type::of(inputs[0]);
    Blob output;
    Evaluation evaluation(arguments, std::span(inputs).first(primitive.vector().sources), {&type, 1}, {&output, 1});
    primitive.reference(evaluation);
    return output.tensor().to_vector<double>();
  }

  Floats by_vectors(const Floats& x, const Floats& y) const {
    Instruction step{primitive.vector, 2, {0, 1}};
    if (primitive.vector_constants != nullptr) {
      step.a = primitive.vector_constants(arguments)[0];
      step.b = primitive.vector_constants(arguments)[1];
    }
    const Floats out(std::ssize(x));
    const float* inputs[] = {x.data(), y.data()};
    float* output = out.data();
    ElementwiseProgram(2, {&step, 1}, {&step.destination, 1}).run(std::ssize(out), inputs, nullptr, &output);
    return out.copy();
  }

  const Primitive& primitive;
  Arguments arguments;
};

TEST(Elementwise, EveryVectorKernelHandlesSpecialValues) {
  const std::vector<float> values{0.0f, -0.0f, 1, -1, 0.3f, -2.5f, 7, INFINITY, -INFINITY, NAN, -NAN};
  const int64_t n = std::ssize(values);
  const Floats x(n * n), y(n * n);
  for (int64_t i = 0; i < n * n; ++i) {
    x[i] = values[i / n];
    y[i] = values[i % n];
  }
  ASSERT_GE(vectorized_primitives().size(), 27);
  for (const Primitive* primitive : vectorized_primitives()) {
    const Applied applied{*primitive, {{"scale", 1.5}, {"shift", -0.25}}};
    const std::vector<double> expected = applied.by_reference(x, y);
    on_every_target([&] { EXPECT_TRUE(close_to(applied.by_vectors(x, y), expected, 3e-7)) << primitive->name; });
  }
}

double error_in_ulp(float actual, double expected) {
  const auto rounded = static_cast<float>(expected);
  if (std::isnan(expected)) return std::isnan(actual) ? 0 : INFINITY;
  if (std::isinf(rounded)) return actual == rounded ? 0 : INFINITY;
  if (std::isnan(actual) || std::signbit(actual) != std::signbit(rounded)) return INFINITY;
  return std::abs(actual - expected) / std::ldexp(1.0, std::max(std::ilogb(rounded), -126) - 23);
}

TEST(Elementwise, FunctionsAreWithinThreeUlp) {
  std::vector<float> points{-0.0f, 88.72283f, 88.72284f, -87.4f, -103.9f, -104.1f};
  for (uint64_t bits = 0; bits < (1ULL << 32U); bits += 100003)
    points.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  for (const float x : random_floats(20000)) points.push_back(x * x * x * 110);
  for (int turn = 1; turn < 20000; ++turn) points.push_back(static_cast<float>(turn * M_PI_2));  // Where sines cancel.
  const Floats x{std::span<const float>(points)};
  for (const Primitive* primitive : vectorized_primitives()) {
    if (primitive->vector().sources > 1 || primitive == &kNormalCdf) continue;
    const Applied applied{*primitive};
    const std::vector<double> expected = applied.by_reference(x, x);
    on_every_target([&] {
      const Floats out = applied.by_vectors(x, x);
      for (size_t i = 0; i < points.size(); ++i) {
        const double error = error_in_ulp(out[i], expected[i]);
        if (error > 3) FAIL() << primitive->name << " at " << points[i] << ": " << error << " ulp";
      }
    });
  }
}

// Without fused products, the rounding of x^2 costs up to x^2 / 2 ulp more.
TEST(Elementwise, TheNormalDistributionKeepsItsLowerTail) {
  Floats x = random_floats(20000);
  for (float& point : x) point *= 15;
  const Applied applied{kNormalCdf};
  const std::vector<double> expected = applied.by_reference(x, x);
  on_every_target([&] {
    const Floats out = applied.by_vectors(x, x);
    for (size_t i = 0; i < x.size(); ++i)
      ASSERT_LE(error_in_ulp(out[i], expected[i]), 8 + (x[i] < 0 ? x[i] * x[i] / 2 : 0)) << x[i];
  });
}

/// The element of `input` that lands on element `index` of `output`.
int64_t source_index(const std::vector<int64_t>& input, const std::vector<int64_t>& output, int64_t index) {
  int64_t source = 0, stride = 1;
  for (size_t back = 1; back <= input.size(); ++back) {
    const int64_t extent = input[input.size() - back], full = output[output.size() - back];
    source += index % full % extent * stride;
    stride *= extent;
    index /= full;
  }
  return source;
}

int64_t product(const std::vector<int64_t>& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

/// Input 0 is full, and output 0 overwrites it.
void check_random_program(const std::vector<int64_t>& shape) {
  constexpr int kInputs = 4, kOutputs = 3;
  struct Smooth {
    const Primitive& primitive;
    double (*formula)(double, double);
  };
  const Smooth smooth[] = {
      {kAdd, [](double x, double y) { return x + y; }},
      {kSub, [](double x, double y) { return x - y; }},
      {kMax, [](double x, double y) { return std::max(x, y); }},
      {kTanh, [](double x, double) { return std::tanh(x); }},
      {kAffine, [](double x, double) { return x * 0.5 + 0.25; }},
      {kBroadcast, [](double x, double) { return x; }},
  };
  std::vector<double (*)(double, double)> formulas;
  int registers = kInputs;
  const auto any_register = [&] { return static_cast<int>(random_between(0, registers - 1)); };
  std::vector<Instruction> steps(random_between(0, 10));
  for (Instruction& step : steps) {
    const Smooth& chosen = smooth[random_between(0, 5)];
    formulas.push_back(chosen.formula);
    step = {chosen.primitive.vector, any_register(), {any_register(), any_register()}, 0.5f, 0.25f};
    if (random_between(0, 1) == 0) step.destination = registers++;
  }
  const int results[kOutputs] = {any_register(), any_register(), registers - 1};

  std::vector<std::vector<int64_t>> shapes(kInputs, shape);
  std::vector<Floats> inputs;
  std::vector<Broadcast> broadcasts;
  for (int i = 0; i < kInputs; ++i) {
    if (i > 0) {
      for (int64_t& extent : shapes[i]) extent = random_between(0, 1) == 0 ? 1 : extent;
      while (!shapes[i].empty() && shapes[i][0] == 1) shapes[i].erase(shapes[i].begin());
    }
    inputs.push_back(random_floats(product(shapes[i])));
    broadcasts.emplace_back(shapes[i], shape);
  }
  const int64_t count = product(shape);
  std::vector<std::vector<double>> expected(kOutputs, std::vector<double>(count));
  std::vector<double> r(registers);
  for (int64_t e = 0; e < count; ++e) {
    for (int i = 0; i < kInputs; ++i) r[i] = inputs[i][source_index(shapes[i], shape, e)];
    for (size_t s = 0; s < steps.size(); ++s) {
      r[steps[s].destination] = formulas[s](r[steps[s].sources[0]], r[steps[s].sources[1]]);
    }
    for (int o = 0; o < kOutputs; ++o) expected[o][e] = r[results[o]];
  }

  on_every_target([&] {
    const ElementwiseProgram program(kInputs, steps, results);
    const Floats out[kOutputs] = {inputs[0], Floats(count), Floats(count)};
    const float* sources[] = {out[0].data(), inputs[1].data(), inputs[2].data(), inputs[3].data()};
    float* destinations[] = {out[0].data(), out[1].data(), out[2].data()};
    program.run(count, sources, broadcasts.data(), destinations);
    for (int o = 0; o < kOutputs; ++o)
      EXPECT_TRUE(close_to(out[o], expected[o], 2e-6)) << testing::PrintToString(shape);
  });
}

TEST(Elementwise, RandomProgramsBroadcastAndRunInPlace) {
  for (int i = 0; i < 200; ++i) {
    std::vector<int64_t> shape(random_between(0, 4));
    for (int64_t& extent : shape) extent = random_between(1, 11);
    check_random_program(shape);
  }
  for (int i = 0; i < 4; ++i) {
    for (const std::vector<int64_t>& shape : {std::vector<int64_t>{3, 0, 5}, {7, 3, 1031}, {2, 3, 2, 3, 2, 3, 2, 3}})
      check_random_program(shape);
  }
}

TEST(Elementwise, RefusesARegisterThatWasNeverWritten) {
  const int output = 2;
  EXPECT_TRUE(fails_with([&] { ElementwiseProgram(1, {}, {&output, 1}); }, {"register 2"}));
}

TEST(Elementwise, DoesNotTouchAnInputThatNothingReads) {
  on_every_target([] {
    const Instruction negate{.function = kNeg.vector, .destination = 2};
    const float x = 3;
    float y = 0;
    const std::array<const float*, 2> inputs{&x, nullptr};
    float* const output = &y;
    ElementwiseProgram(2, {&negate, 1}, {&negate.destination, 1}).run(1, inputs.data(), nullptr, &output);
    EXPECT_EQ(y, -3);
  });
}

TEST(Optimizers, MatchTheirFormulas) {
  const AdamStep s{.rate = 0.1f,
                   .beta1 = 0.9f,
                   .beta2 = 0.99f,
                   .epsilon = 1e-3f,
                   .weight_decay = 0.2f,
                   .correction1 = 0.3f,
                   .correction2 = 0.05f};
  for (const int64_t n : {0, 1, 37, 70001}) {
    const Floats g = random_floats(n), m = random_floats(n), v = random_floats(n), w = random_floats(n);
    if (n > 1) g[1] = NAN;
    std::vector<double> sgd(n), velocity(n), momentum(n), mean(n), square(n), adam(n);
    for (int64_t i = 0; i < n; ++i) {
      const double gradient = g[i];
      v[i] = std::abs(v[i]);
      sgd[i] = w[i] - s.rate * gradient;
      velocity[i] = double{s.beta1} * m[i] + gradient;
      momentum[i] = w[i] - s.rate * velocity[i];
      mean[i] = double{s.beta1} * m[i] + (1 - s.beta1) * gradient;
      square[i] = double{s.beta2} * v[i] + (1 - s.beta2) * gradient * gradient;
      adam[i] = w[i] * (1.0 - s.rate * s.weight_decay) -
                s.rate * mean[i] / s.correction1 / (std::sqrt(square[i] / s.correction2) + s.epsilon);
    }
    on_every_target([&] {
      const Floats w1 = w.copy(), w2 = w.copy(), w3 = w.copy(), m2 = m.copy(), m3 = m.copy(), v3 = v.copy();
      sgd_update(n, s.rate, g.data(), w1.data());
      momentum_update(n, s.rate, s.beta1, g.data(), m2.data(), w2.data());
      adam_update(n, s, g.data(), m3.data(), v3.data(), w3.data());
      EXPECT_TRUE(close_to(w1, sgd, 1e-6));
      EXPECT_TRUE(close_to(m2, velocity, 1e-6));
      EXPECT_TRUE(close_to(w2, momentum, 1e-6));
      EXPECT_TRUE(close_to(m3, mean, 1e-6));
      EXPECT_TRUE(close_to(v3, square, 1e-6));
      EXPECT_TRUE(close_to(w3, adam, 1e-6));
    });
  }
}

TEST(Optimizers, DecayingMomentsSkipTheDenormals) {
  on_every_target([] {
    const float g = 0;
    float velocity = 1, mean = 1, square = 1, w = 0;
    for (int step = 0; step < 1000; ++step) {
      momentum_update(1, 0.1f, 0.9f, &g, &velocity, &w);
      adam_update(1, {.rate = 0.1f, .beta1 = 0.9f, .beta2 = 0.9f, .epsilon = 1e-8f}, &g, &mean, &square, &w);
      for (const float moment : {velocity, mean, square}) ASSERT_NE(std::fpclassify(moment), FP_SUBNORMAL);
    }
    EXPECT_EQ(velocity + mean + square, 0);
  });
}

}  // namespace
}  // namespace backflow::kernels
