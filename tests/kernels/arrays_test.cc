// Sums, extremes, softmax, transposition, rows of tables, and the threads under them.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "kernels/reduce.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#include "kernels/transpose.h"
#include "runtime/parallel.h"
#include "tests/kernels/harness.h"

namespace backflow::kernels {
namespace {

using namespace test;

constexpr std::array<int64_t, 3> kViews[] = {{0, 3, 2},     {2, 0, 3},     {2, 3, 0},   {1, 1, 1},   {5, 7, 1},
                                             {3, 4, 5},     {2, 9, 4},     {2, 33, 70}, {1, 64, 10}, {3, 5000, 1},
                                             {1, 301, 601}, {9, 130, 131}, {2, 3, 1100}};

template <class T>
class Arrays : public testing::Test {};
TYPED_TEST_SUITE(Arrays, BothFloats);

std::vector<double> rounded(const std::vector<long double>& exact) { return {exact.begin(), exact.end()}; }

// The line, among outer * inner, on which element i of [outer, n, inner] lies.
int64_t line_of(int64_t i, int64_t n, int64_t inner) { return i / (n * inner) * inner + i % inner; }

TYPED_TEST(Arrays, SumsMatchLoops) {
  using T = TypeParam;
  for (const auto& view : kViews) {
    const int64_t outer = view[0], n = view[1], inner = view[2];
    const Reals<T> a = random_floats<T>(outer * n * inner), b = random_floats<T>(outer * n * inner), x = a.copy();
    std::vector<long double> expected(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) expected[line_of(i, n, inner)] += 0.5 * (x[i] *= b[i]);
    on_every_target([&] {
      const Reals<T> y(outer * inner), fused(outer * inner);
      sum_middle(outer, n, inner, 0.5, x.data(), y.data());
      EXPECT_TRUE(close_to(y, rounded(expected), in_precision_of<T>(3e-6))) << testing::PrintToString(view);
      sum_products_middle(outer, n, inner, 0.5, a.data(), b.data(), fused.data());
      EXPECT_TRUE(close_to(fused, {y.begin(), y.end()}, 0)) << testing::PrintToString(view);
    });
  }
}

TYPED_TEST(Arrays, NormsMatchLoopsWhereSquaresAreOutOfRange) {
  using T = TypeParam;
  constexpr int kFar = std::numeric_limits<T>::max_exponent * 3 / 4;
  for (const auto& view : kViews) {
    const int64_t outer = view[0], n = view[1], inner = view[2];
    const Reals<T> x = random_floats<T>(outer * n * inner);
    const auto exponent = [](int64_t line) { return static_cast<int>((line + 2) % 3 - 1) * kFar; };
    std::vector<long double> expected(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      expected[line_of(i, n, inner)] += static_cast<long double>(x[i]) * x[i];
      x[i] = std::ldexp(x[i], exponent(line_of(i, n, inner)));
    }
    for (long double& norm : expected) norm = std::sqrt(norm);
    on_every_target([&] {
      const Reals<T> y(outer * inner);
      norm_middle(outer, n, inner, x.data(), y.data());
      for (int64_t line = 0; line < outer * inner; ++line) y[line] = std::ldexp(y[line], -exponent(line));
      // A float is rounded once, and a double at each term.
      EXPECT_TRUE(close_to(y, rounded(expected), sizeof(T) == 4 ? 2e-7 : 1e-14)) << testing::PrintToString(view);
    });
  }
}

TYPED_TEST(Arrays, SumsStayAccurateOverMillionsOfTerms) {
  using T = TypeParam;
  const Reals<T> x(3000000);
  std::fill_n(x.data(), x.size(), T(0.1));
  on_every_target([&] {
    for (const int64_t inner : {1, 3}) {
      const int64_t n = std::ssize(x) / inner;
      const Reals<T> y(inner);
      sum_middle(1, n, inner, 1, x.data(), y.data());
      EXPECT_TRUE(close_to(y, std::vector<double>(inner, static_cast<double>(n) * T(0.1)), in_precision_of<T>(1e-6)));
    }
  });
}

// With few values to draw from, most lines have a tie.
template <class T>
void check_extremes(int64_t outer, int64_t n, int64_t inner, const std::vector<T>& values, Extreme wanted) {
  const Reals<T> x(outer * n * inner);
  std::vector<T> bests(outer * inner);
  std::vector<int64_t> expected(outer * inner);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const int64_t line = line_of(i, n, inner), place = i / inner % n;
    const T next = x[i] = values[random_between(0, n) < 3 ? random_between(0, std::ssize(values) - 1) : 0];
    T& best = bests[line];
    const bool wins = place == 0 || (!std::isnan(best) && !(wanted.smallest ? next >= best : next <= best));
    if (wins || (wanted.last && (next == best || std::isnan(next)))) expected[line] = place;
    if (wins) best = next;
  }
  on_every_target([&] {
    const Reals<T> y(outer * inner);
    std::vector<int64_t> places(outer * inner, -1);
    extreme_middle(outer, n, inner, wanted.smallest, x.data(), y.data());
    place_of_extreme(outer, n, inner, wanted, x.data(), places.data());
    EXPECT_EQ(std::memcmp(y.data(), bests.data(), y.size_bytes()), 0);
    EXPECT_EQ(places, expected);
  });
}

TYPED_TEST(Arrays, ExtremesKeepTheirRulesForNanTiesAndZeros) {
  using T = TypeParam;
  const std::vector<T> kinds[] = {{1, 2, -3, NAN}, {-1, 0.0, -0.0}, {1, 0.0, -0.0}, {-INFINITY}, {INFINITY, 5}};
  for (const auto& [outer, n, inner] :
       {std::array{3, 1, 1}, {40, 3, 1}, {30, 16, 1}, {30, 37, 1}, {9, 333, 1}, {5, 7, 3}, {2, 19, 37}, {1, 2, 600}}) {
    for (int i = 0; i < 4 * std::ssize(kinds); ++i) {
      SCOPED_TRACE(testing::Message() << outer << "x" << n << "x" << inner << ", " << i);
      check_extremes(outer, n, inner, kinds[i / 4], {.smallest = (i & 1) != 0, .last = (i & 2) != 0});
    }
  }
  check_extremes<T>(70, 1000, 1, kinds[0], {});  // Large enough for two threads.
}

TYPED_TEST(Arrays, TransposeMovesEveryElement) {
  using T = TypeParam;
  for (const auto& view : kViews) {
    const int64_t batch = view[0], rows = view[1], columns = view[2], size = rows * columns;
    const Reals<T> x = random_floats<T>(batch * size);
    std::vector<double> expected(x.size());
    for (int64_t i = 0; i < batch * size; ++i)
      expected[i / size * size + i % columns * rows + i % size / columns] = x[i];
    on_every_target([&] {
      const Reals<T> y(batch * size);
      transpose(batch, rows, columns, x.data(), y.data());
      EXPECT_TRUE(close_to(y, expected, 0)) << testing::PrintToString(view);
    });
  }
}

constexpr std::array<int64_t, 3> kLines[] = {{21, 0, 1},  {21, 1, 1},  {21, 2, 1},    {121, 10, 1},
                                             {21, 16, 1}, {21, 67, 1}, {21, 3001, 1}, {3, 0, 2},
                                             {3, 1, 7},   {4, 5, 3},   {2, 3, 1100},  {2, 70, 150}};

TYPED_TEST(Arrays, SoftmaxMatchesLoopsInPlace) {
  using T = TypeParam;
  for (const auto& view : kLines) {
    const int64_t outer = view[0], n = view[1], inner = view[2], size = outer * n * inner;
    const Reals<T> x = random_floats<T>(size), dy = random_floats<T>(size), p(size);
    std::vector<long double> most(outer * inner, -INFINITY), sums(outer * inner), means(outer * inner);
    for (int64_t i = 0; i < size; ++i) {
      const int64_t line = line_of(i, n, inner), place = i / inner % n;
      x[i] = x[i] * static_cast<T>(line % 21 * 4 + 1) + (line % 2 == 0 ? 500 : -500);
      if (line < 4 && place == (line == 1 ? 0 : n - 1)) x[i] = std::array{-INFINITY, NAN, NAN, INFINITY}[line];
      if (line == 2) dy[i] = 0;
      most[line] = std::fmax(most[line], x[i]);
    }
    for (int64_t i = 0; i < size; ++i) sums[line_of(i, n, inner)] += std::exp(x[i] - most[line_of(i, n, inner)]);
    std::vector<long double> plain(size), logarithm(size), gradient(size);
    for (int64_t i = 0; i < size; ++i) {
      const int64_t line = line_of(i, n, inner);
      logarithm[i] = x[i] - most[line] - std::log(sums[line]);
      plain[i] = std::exp(logarithm[i]);
      p[i] = static_cast<T>(plain[i]);
      means[line] += plain[i] * dy[i];
    }
    for (int64_t i = 0; i < size; ++i)
      gradient[i] = line_of(i, n, inner) == 2 ? 0 : plain[i] * (dy[i] - means[line_of(i, n, inner)]);
    SCOPED_TRACE(testing::PrintToString(view));
    on_every_target([&] {
      const Reals<T> y = x.copy(), log_y = x.copy(), dx = dy.copy();
      softmax(outer, n, inner, y.data(), y.data());
      log_softmax(outer, n, inner, log_y.data(), log_y.data());
      softmax_gradient(outer, n, inner, p.data(), dx.data(), dx.data());
      EXPECT_TRUE(close_to(y, rounded(plain), in_precision_of<T>(2e-7)));
      EXPECT_TRUE(close_to(log_y, rounded(logarithm), in_precision_of<T>(4e-7)));
      EXPECT_TRUE(close_to(dx, rounded(gradient), in_precision_of<T>(2e-7)));
    });
  }
}

TYPED_TEST(Arrays, TheGradientOfLogSoftmaxMatchesLoopsInPlace) {
  using T = TypeParam;
  for (const auto& view : kLines) {
    const int64_t outer = view[0], n = view[1], inner = view[2], size = outer * n * inner;
    const Reals<T> y = random_floats<T>(size), dy = random_floats<T>(size);
    std::vector<long double> sums(outer * inner), expected(size);
    for (int64_t i = 0; i < size; ++i) sums[line_of(i, n, inner)] += dy[i];
    for (int64_t i = 0; i < size; ++i) {
      y[i] -= 5;
      expected[i] = dy[i] - std::exp(static_cast<long double>(y[i])) * sums[line_of(i, n, inner)];
      if (line_of(i, n, inner) != 2) continue;
      y[i] = NAN;
      expected[i] = dy[i] = 0;
    }
    on_every_target([&] {
      const Reals<T> dx = dy.copy();
      log_softmax_gradient(outer, n, inner, y.data(), dx.data(), dx.data());
      EXPECT_TRUE(close_to(dx, rounded(expected), in_precision_of<T>(1e-6))) << testing::PrintToString(view);
    });
  }
}

TYPED_TEST(Arrays, RowsAreGatheredAndScatteredWithRepeatedIndices) {
  using T = TypeParam;
  for (const int64_t width : {0, 1, 7, 32, 77}) {
    for (const int64_t bags : {0, 3, 400}) {
      constexpr int64_t kRows = 300;
      std::vector<int32_t> lengths, bag_of;
      std::vector<int64_t> ids;
      for (int32_t bag = 0; bag < bags; ++bag) {
        lengths.push_back(static_cast<int32_t>(random_between(0, 9)));
        bag_of.insert(bag_of.end(), lengths.back(), bag);
        while (ids.size() < bag_of.size()) ids.push_back(random_between(0, kRows - 1));
      }
      const int64_t count = std::ssize(ids);
      const Reals<T> table = random_floats<T>(kRows * width), rows = random_floats<T>(std::max(count, bags) * width);
      std::vector<double> sums(bags * width), by_row(table.begin(), table.end()), by_bag = by_row;
      for (int64_t e = 0; e < count * width; ++e) {
        const int64_t in_table = ids[e / width] * width + e % width, in_bag = bag_of[e / width] * width + e % width;
        sums[in_bag] += table[in_table];
        by_row[in_table] -= 0.5 * rows[e];
        by_bag[in_table] -= 0.5 * rows[in_bag];
      }
      on_every_target([&] {
        const Indices indices(ids.data(), count), sizes(lengths.data(), bags);
        const Reals<T> y2(bags * width), table1 = table.copy(), table2 = table.copy();
        sum_bags(width, table.data(), indices, sizes, y2.data());
        scatter_add_rows(width, -0.5, rows.data(), indices, table1.data());
        scatter_add_bags(width, -0.5, rows.data(), indices, sizes, table2.data());
        EXPECT_TRUE(close_to(y2, sums, in_precision_of<T>(1e-6)));
        EXPECT_TRUE(close_to(table1, by_row, in_precision_of<T>(1e-6)));
        EXPECT_TRUE(close_to(table2, by_bag, in_precision_of<T>(1e-6)));
      });
    }
  }
}

TEST(Parallel, RunsEachTaskOnceFromSeveralCallers) {
  const auto call = [] {
    for (int round = 0; round < 2000; ++round) {
      std::array<int, 7> runs{};
      const int count = round % 8;
      parallel_for(count, [&](int64_t i) { parallel_for(2, [&](int64_t) { std::atomic_ref(runs[i])++; }); });
      for (int i = 0; i < 7; ++i) ASSERT_EQ(runs[i], i < count ? 2 : 0);
    }
  };
  const std::jthread other(call);
  call();
}

TEST(Parallel, PassesOnWhatATaskThrows) {
  for (int round = 0; round < 100; ++round) {
    const auto task = [&](int64_t i) {
      if (i == round % 2) throw std::range_error("task");
    };
    EXPECT_THROW(parallel_for(2, task), std::range_error);
  }
}

}  // namespace
}  // namespace backflow::kernels
