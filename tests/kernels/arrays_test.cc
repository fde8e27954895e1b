// Sums, softmax, transposition, rows of tables, and the threads under them.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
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

TEST(SumMiddle, MatchesLoops) {
  for (const auto& view : kViews) {
    const int64_t outer = view[0], n = view[1], inner = view[2];
    const Floats x = random_floats(outer * n * inner);
    std::vector<double> expected(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) expected[i / (n * inner) * inner + i % inner] += 0.5 * x[i];
    on_every_target([&] {
      const Floats y(outer * inner);
      sum_middle(outer, n, inner, 0.5f, x.data(), y.data());
      EXPECT_TRUE(close_to(y, expected, 3e-6)) << testing::PrintToString(view);
    });
  }
}

TEST(NormMiddle, MatchesLoopsWhereSquaresAreOutOfRange) {
  for (const auto& view : kViews) {
    const int64_t outer = view[0], n = view[1], inner = view[2];
    Floats x = random_floats(outer * n * inner);
    for (float& element : x) element *= 1e30f;
    std::vector<double> expected(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      double& norm = expected[i / (n * inner) * inner + i % inner];
      norm = std::hypot(norm, double{x[i]});
    }
    on_every_target([&] {
      const Floats y(outer * inner);
      norm_middle(outer, n, inner, 1, x.data(), y.data());
      EXPECT_TRUE(close_to(y, expected, 2e-7)) << testing::PrintToString(view);
    });
  }
}

TEST(SumMiddle, StaysAccurateOverMillionsOfTerms) {
  const Floats x(3000000);
  std::fill_n(x.data(), x.size(), 0.1f);
  on_every_target([&] {
    for (const int64_t inner : {1, 3}) {
      const int64_t n = std::ssize(x) / inner;
      const Floats y(inner);
      sum_middle(1, n, inner, 1, x.data(), y.data());
      EXPECT_TRUE(close_to(y, std::vector<double>(inner, static_cast<double>(n) * 0.1f), 1e-6));
    }
  });
}

TEST(Transpose, MovesEveryElement) {
  for (const auto& view : kViews) {
    const int64_t batch = view[0], rows = view[1], columns = view[2], size = rows * columns;
    const Floats x = random_floats(batch * size);
    std::vector<double> expected(x.size());
    for (int64_t i = 0; i < batch * size; ++i)
      expected[i / size * size + i % columns * rows + i % size / columns] = x[i];
    on_every_target([&] {
      const Floats y(batch * size);
      transpose(batch, rows, columns, x.data(), y.data());
      EXPECT_TRUE(close_to(y, expected, 0)) << testing::PrintToString(view);
    });
  }
}

TEST(Softmax, MatchesLoopsInPlace) {
  for (const int64_t n : {0, 1, 2, 10, 16, 67, 3001}) {
    constexpr int64_t kRows = 21;
    const Floats x = random_floats(kRows * n), dy = random_floats(kRows * n), p(kRows * n);
    for (int64_t i = 0; i < kRows * n; ++i) {
      const int64_t row = i / n;
      x[i] = x[i] * static_cast<float>(row * 4 + 1) + (row % 2 == 0 ? 500.0f : -500.0f);
    }
    if (n > 0) {
      x[n - 1] = -INFINITY;
      x[n] = NAN;
      x[4 * n - 1] = INFINITY;
    }
    std::vector<double> plain(x.size()), logarithm(x.size()), gradient(x.size());
    for (int64_t row = 0; row < kRows * n; row += n) {
      double most = -INFINITY, sum = 0, mean = 0;
      for (int64_t i = row; i < row + n; ++i) most = std::fmax(most, x[i]);
      for (int64_t i = row; i < row + n; ++i) sum += std::exp(x[i] - most);
      for (int64_t i = row; i < row + n; ++i) {
        logarithm[i] = x[i] - most - std::log(sum);
        plain[i] = std::exp(logarithm[i]);
        p[i] = static_cast<float>(plain[i]);
        mean += plain[i] * dy[i];
      }
      for (int64_t i = row; i < row + n; ++i) gradient[i] = plain[i] * (dy[i] - mean);
    }
    on_every_target([&] {
      const Floats y = x.copy(), log_y = x.copy(), dx = dy.copy();
      softmax(kRows, n, y.data(), y.data());
      log_softmax(kRows, n, log_y.data(), log_y.data());
      softmax_gradient(kRows, n, p.data(), dx.data(), dx.data());
      EXPECT_TRUE(close_to(y, plain, 2e-7)) << n;
      EXPECT_TRUE(close_to(log_y, logarithm, 4e-7)) << n;
      EXPECT_TRUE(close_to(dx, gradient, 2e-7)) << n;
    });
  }
}

TEST(Softmax, TheLogarithmsGradientMatchesLoopsInPlace) {
  for (const int64_t n : {0, 1, 10, 67, 3001}) {
    constexpr int64_t kRows = 121;
    const Floats y = random_floats(kRows * n), dy = random_floats(kRows * n);
    std::vector<double> sums(kRows), expected(kRows * n);
    for (int64_t i = 0; i < kRows * n; ++i) sums[i / n] += dy[i];
    for (int64_t i = 0; i < kRows * n; ++i) expected[i] = dy[i] - std::exp(y[i] -= 5) * sums[i / n];
    on_every_target([&] {
      const Floats dx = dy.copy();
      log_softmax_gradient(kRows, n, y.data(), dx.data(), dx.data());
      EXPECT_TRUE(close_to(dx, expected, 1e-6)) << n;
    });
  }
}

TEST(Rows, GatherAndScatterMatchLoopsWithRepeatedIndices) {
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
      const Floats table = random_floats(kRows * width), rows = random_floats(std::max(count, bags) * width);
      std::vector<double> sums(bags * width), by_row(table.begin(), table.end()), by_bag = by_row;
      for (int64_t e = 0; e < count * width; ++e) {
        const int64_t in_table = ids[e / width] * width + e % width, in_bag = bag_of[e / width] * width + e % width;
        sums[in_bag] += table[in_table];
        by_row[in_table] -= 0.5 * rows[e];
        by_bag[in_table] -= 0.5 * rows[in_bag];
      }
      on_every_target([&] {
        const Indices indices(ids.data(), count), sizes(lengths.data(), bags);
        const Floats y2(bags * width), table1 = table.copy(), table2 = table.copy();
        sum_bags(width, table.data(), indices, sizes, y2.data());
        scatter_add_rows(width, -0.5f, rows.data(), indices, table1.data());
        scatter_add_bags(width, -0.5f, rows.data(), indices, sizes, table2.data());
        EXPECT_TRUE(close_to(y2, sums, 1e-6));
        EXPECT_TRUE(close_to(table1, by_row, 1e-6));
        EXPECT_TRUE(close_to(table2, by_bag, 1e-6));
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
