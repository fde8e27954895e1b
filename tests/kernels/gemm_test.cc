#include "kernels/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/epilogue.h"
#include "kernels/small_gemm.h"
#include "tests/kernels/harness.h"

namespace backflow::kernels {
namespace {

using namespace test;

double activated(Activation activation, double x) {
  if (activation == Activation::kRelu) return x < 0 ? 0 : x;
  if (activation == Activation::kTanh) return std::tanh(x);
  return activation == Activation::kSigmoid ? 1 / (1 + std::exp(-x)) : x;
}

/// All leading dimensions are given.
template <class T>
void naive_gemm(const Gemm& g, const GemmOperands<T>& x, double* c) {
  const int64_t a_step = g.transpose_a ? g.lda : 1, b_step = g.transpose_b ? 1 : g.ldb;
  for (int64_t i = 0; i < g.m; ++i) {
    for (int64_t j = 0; j < g.n; ++j) {
      const T *a = x.a + (g.transpose_a ? i : i * g.lda), *b = x.b + (g.transpose_b ? j * g.ldb : j);
      long double sum = 0;
      for (int64_t p = 0; p < g.k; ++p) sum += static_cast<long double>(a[p * a_step]) * b[p * b_step];
      sum = g.alpha * sum + (x.bias ? x.bias[j] : 0.0) +
            (x.addend ? x.addend[i * g.ld_addend + (g.addend_is_column ? 0 : j)] : 0.0);
      c[i * g.ldc + j] = activated(g.activation, static_cast<double>(sum));
    }
  }
}

template <class T>
Reals<T> random_matrix(int64_t rows, int64_t columns, int64_t ld) {
  return random_floats<T>(rows == 0 ? 0 : (rows - 1) * ld + columns);
}

/// Checks one size, with a random choice of everything else. A plain one has no bias, activation or column.
template <class T>
void check_gemm(int64_t m, int64_t n, int64_t k, int transposes, bool is_plain = false) {
  Gemm g{m, n, k, (transposes & 1) != 0, (transposes & 2) != 0};
  g.alpha = random_between(0, 1) == 0 ? 1 : static_cast<T>(-0.7);
  g.activation = static_cast<Activation>(is_plain ? 0 : random_between(0, 3));
  const bool dense = random_between(0, 1) == 0, has_bias = !is_plain && random_between(0, 1) == 0;
  const int64_t addend_kind = random_between(0, is_plain ? 2 : 3);  // None, apart from C, C itself, or a column.
  g.addend_is_column = addend_kind == 3;
  const auto leading = [&](int64_t columns) { return columns + (dense ? 0 : random_between(1, 9)); };
  Gemm full = g;
  full.lda = leading(g.transpose_a ? m : k);
  full.ldb = leading(g.transpose_b ? k : n);
  full.ldc = leading(n);
  full.ld_addend = addend_kind == 2 ? full.ldc : leading(g.addend_is_column ? 1 : n);
  if (!dense) g = full;
  SCOPED_TRACE(testing::Message() << m << "x" << n << "x" << k << ", transposes " << transposes);

  const Reals<T> a = g.transpose_a ? random_matrix<T>(k, m, full.lda) : random_matrix<T>(m, k, full.lda);
  const Reals<T> b = g.transpose_b ? random_matrix<T>(n, k, full.ldb) : random_matrix<T>(k, n, full.ldb);
  const Reals<T> bias = random_floats<T>(n), addend = random_matrix<T>(m, g.addend_is_column ? 1 : n, full.ld_addend),
                 start = random_matrix<T>(m, n, full.ldc);
  const auto operands = [&](const Reals<T>& right, const Reals<T>& c) {
    const std::array<const T*, 4> addends{nullptr, addend.data(), c.data(), addend.data()};
    return GemmOperands<T>{a.data(), right.data(), c.data(), has_bias ? bias.data() : nullptr, addends[addend_kind]};
  };
  std::vector<double> expected(start.begin(), start.end());  // The gaps between rows must stay as they are.
  naive_gemm<T>(full, operands(b, start), expected.data());

  const double tolerance = in_precision_of<T>(3e-7 + 5e-8 * static_cast<double>(k));
  on_every_target([&] {
    const Reals<T> c = start.copy(), again = start.copy(), from_packed = start.copy(), packed(packed_b_size<T>(g));
    gemm<T>(g, operands(b, c));
    EXPECT_TRUE(close_to(c, expected, tolerance));
    gemm<T>(g, operands(b, again));
    EXPECT_TRUE(std::equal(c.data(), c.data() + c.size(), again.data()));
    pack_b(g, b.data(), packed.data());
    gemm_packed(g, operands(packed, from_packed));
    EXPECT_TRUE(close_to(from_packed, expected, tolerance)) << "packed";
    if (!is_plain) return;
    ASSERT_TRUE(is_small(g));
    const Reals<T> from_small = start.copy();
    SmallGemm<T>{g}(operands(b, from_small));
    EXPECT_TRUE(close_to(from_small, expected, tolerance)) << "small";
  });
}

template <class T>
class MatrixProduct : public testing::Test {};
TYPED_TEST_SUITE(MatrixProduct, BothFloats);

TYPED_TEST(MatrixProduct, MatchesLoopsAtSmallSizes) {
  using T = TypeParam;
  for (int i = 0; i < 400; ++i)
    check_gemm<T>(random_between(0, 20), random_between(0, 70), random_between(0, 40), i % 4);
}

TYPED_TEST(MatrixProduct, MatchesLoopsWithBInRegisters) {
  using T = TypeParam;
  for (int i = 0; i < 40 * kDeepestSmallGemm; ++i)
    check_gemm<T>(random_between(1, 9), i % 5 == 0 ? 1 : random_between(1, 19), 1 + i / 40, i % 4, true);
}

TYPED_TEST(MatrixProduct, MatchesLoopsAcrossBlocksAndThreads) {
  using T = TypeParam;
  constexpr std::array<int64_t, 3> kSizes[] = {{1, 1, 3000},  {1, 515, 600}, {1, 256, 64},   {2, 192, 33},
                                               {700, 1, 300}, {300, 520, 1}, {8, 64, 64},    {16, 64, 64},
                                               {64, 10, 128}, {7, 70, 2100}, {21, 450, 300}, {131, 139, 70},
                                               {70, 21, 700}, {5, 130, 0},   {50, 3, 1600}};
  for (const auto& [m, n, k] : kSizes) {
    for (int transposes = 0; transposes < 4; ++transposes) check_gemm<T>(m, n, k, transposes);
  }
}

// Strips of a transposed A that are kept, of 12 rows too; rows of A a page apart; a distant B under few rows.
TYPED_TEST(MatrixProduct, MatchesLoopsOnDistantOperands) {
  using T = TypeParam;
  check_gemm<T>(2, 25001, 16, 2);  // Threads take its parts as they come free.
  for (const int64_t m : {24, 31}) check_gemm<T>(m, 450, 600, 1);
  for (int i = 0; i < 4; ++i) check_gemm<T>(70, 130, 1024, i % 2 * 2);
  for (const int64_t m : {1, 7, 19}) {
    for (const int transposes : {0, 2}) check_gemm<T>(m, 675, 590, transposes);
  }
}

// Each has a path of its own, for some of the settings that check_gemm() draws.
TYPED_TEST(MatrixProduct, MatchesLoopsForOneExampleAndForADeepBatch) {
  using T = TypeParam;
  for (int i = 0; i < 40; ++i) check_gemm<T>(random_between(1, 9), random_between(1, 40), 1, i % 2);
  for (int i = 0; i < 20; ++i) check_gemm<T>(random_between(30, 40), random_between(30, 40), 600, 1 + i % 2 * 2);
}

TYPED_TEST(MatrixProduct, MatchesLoopsForAMatrixAndAVector) {
  using T = TypeParam;
  for (int i = 0; i < 80; ++i) check_gemm<T>(random_between(2, 150), 1, random_between(1, i < 40 ? 30 : 600), i % 4);
  for (int i = 0; i < 20; ++i) check_gemm<T>(1, random_between(2, 150), random_between(1, 600), i % 4);
  for (int i = 0; i < 24; ++i) check_gemm<T>(2100, 1, i % 3 == 0 ? 3 : 37, i % 2);
}

// Each block of the depth is less than half the spacing of floats near the addend, and all are exact in binary.
TYPED_TEST(MatrixProduct, AddsTheAddendOnceToTheWholeProduct) {
  using T = TypeParam;
  constexpr int64_t kDepth = 4096;
  constexpr double kSpacing = std::numeric_limits<T>::epsilon();
  for (const auto& [m, n] : {std::pair(1, 1), {2, 128}, {21, 1}, {1, 21}, {40, 70}}) {
    for (int transposes = 0; transposes < 4; ++transposes) {
      const Gemm g{m, n, kDepth, (transposes & 1) != 0, (transposes & 2) != 0, kSpacing / kDepth};
      const Reals<T> a(std::vector<T>(m * kDepth, 1)), b(std::vector<T>(n * kDepth, 1));
      const Reals<T> ones(std::vector<T>(g.m * g.n, 1));
      on_every_target([&] {
        for (const bool in_place : {false, true}) {
          const Reals<T> c = ones.copy();
          gemm<T>(g, {.a = a.data(), .b = b.data(), .c = c.data(), .addend = in_place ? c.data() : ones.data()});
          EXPECT_TRUE(close_to(c, std::vector(c.size(), 1 + kSpacing), 0)) << m << "x" << n << ", " << transposes;
        }
      });
    }
  }
}

template <class T>
void add_sources(const Instruction& step, void* const* slots, int64_t count) {
  const auto *x = static_cast<const T*>(slots[step.sources[0]]), *y = static_cast<const T*>(slots[step.sources[1]]);
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(slots[step.destination])[i] = x[i] + y[i];
}

// It adds to C in place, so an element that it met twice, or too early, would be wrong.
TYPED_TEST(MatrixProduct, RunsItsEpilogueOnceOnEachElementInEveryForm) {
  using T = TypeParam;
  constexpr DType kType = std::is_same_v<T, float> ? DType::kFloat32 : DType::kFloat64;
  const Instruction sum{
      .function = {.run = add_sources<T>, .sources = 2}, .destination = 2, .sources = {0, 1}, .dtype = kType};
  constexpr std::array<int64_t, 3> kSizes[] = {{1, 700, 300}, {700, 1, 30},  {3, 50, 900}, {30, 40, 700},
                                               {9, 20, 0},    {9, 15001, 3}, {40, 3301, 2}};
  for (const auto& [m, n, k] : kSizes) {
    for (int transposes = 0; transposes < 3; ++transposes) {
      const Gemm g{m, n, k, transposes == 1, transposes == 2, 1, Activation::kTanh};
      const Reals<T> a = random_floats<T>(m * k), b = random_floats<T>(k * n), term = random_floats<T>(m * n);
      on_every_target([&] {
        const Reals<T> plain(term.size()), c(term.size());
        gemm<T>(g, {a.data(), b.data(), plain.data()});
        std::vector<double> expected(c.size());
        for (size_t i = 0; i < c.size(); ++i) expected[i] = plain[i] + term[i];
        const ElementwiseProgram program(std::array{kType, kType}, {&sum, 1}, std::array{2});
        const std::array<const void*, 2> inputs{c.data(), term.data()};
        void* const output = c.data();
        const Epilogue epilogue{&program, inputs.data(), nullptr, &output, std::span(inputs).last(1)};
        gemm<T>(g, {.a = a.data(), .b = b.data(), .c = c.data(), .epilogue = &epilogue});
        EXPECT_TRUE(close_to(c, expected, in_precision_of<T>(1e-5))) << g.m << "x" << g.n << ", " << transposes;
      });
    }
  }
}

TYPED_TEST(MatrixProduct, MatchesLoopsOnATallProduct) {
  using T = TypeParam;
  for (int i = 0; i < 6; ++i) check_gemm<T>(1540, 3, 260, i % 2);
}

TYPED_TEST(MatrixProduct, KeepsNanAndInfinityInTheirRowsAndColumns) {
  using T = TypeParam;
  for (const bool transpose_b : {false, true}) {
    const Gemm g{.m = 3,
                 .n = 19,
                 .k = 67,
                 .transpose_b = transpose_b,
                 .activation = Activation::kRelu,
                 .lda = 67,
                 .ldb = transpose_b ? 67 : 19,
                 .ldc = 19};
    const Reals<T> a = random_floats<T>(g.m * g.k), b = random_floats<T>(g.k * g.n), c(g.m * g.n);
    a[g.k] = NAN;
    b.back() = INFINITY;
    std::vector<double> expected(c.size());
    naive_gemm<T>(g, {a.data(), b.data()}, expected.data());
    on_every_target([&] {
      gemm<T>(g, {a.data(), b.data(), c.data()});
      EXPECT_TRUE(close_to(c, expected, in_precision_of<T>(1e-5)));
    });
  }
}

TYPED_TEST(MatrixProduct, MatchesLoopsOnABatchOfSmallMatrices) {
  using T = TypeParam;
  const Gemm g{.m = 3, .n = 5, .k = 4, .transpose_b = true, .lda = 4, .ldb = 4, .ldc = 5, .ld_addend = 5};
  const BatchAxis outer{300, 84, 0, 105, 15}, inner{7, 12, 20, 15, 0};
  const Reals<T> a = random_floats<T>(outer.count * outer.a), b = random_floats<T>(inner.count * inner.b),
                 addend = random_floats<T>(outer.count * outer.addend);
  std::vector<double> expected(outer.count * outer.c);
  for (int64_t i = 0; i < outer.count * inner.count; ++i) {
    naive_gemm<T>(g, {.a = &a[i * 12], .b = &b[i % 7 * 20], .addend = &addend[i / 7 * 15]}, &expected[i * 15]);
  }
  on_every_target([&] {
    const Reals<T> c(outer.count * outer.c);
    gemm_batched<T>(g, {.a = a.data(), .b = b.data(), .c = c.data(), .addend = addend.data()}, outer, inner);
    EXPECT_TRUE(close_to(c, expected, in_precision_of<T>(1e-6)));
  });
}

TYPED_TEST(MatrixProduct, BatchesReachHeadsWhereTheyLie) {
  using T = TypeParam;
  constexpr int64_t kBatch = 3, kTokens = 37, kHeads = 4, kWidth = 33, kRow = kHeads * kWidth,
                    kScores = kTokens * kTokens;
  const Gemm g{.m = kTokens,
               .n = kTokens,
               .k = kWidth,
               .transpose_b = true,
               .lda = kRow,
               .ldb = kRow,
               .ldc = kTokens,
               .ld_addend = kTokens};
  const BatchAxis outer{kBatch, kTokens * kRow, kTokens * kRow, kHeads * kScores, kScores},
      inner{kHeads, kWidth, kWidth, kScores, 0};
  const Reals<T> q = random_floats<T>(kBatch * outer.a), k = random_floats<T>(kBatch * outer.b),
                 mask = random_floats<T>(kBatch * kScores);
  std::vector<double> expected(kBatch * outer.c);
  for (int64_t i = 0; i < kBatch; ++i) {
    for (int64_t h = 0; h < kHeads; ++h) {
      const int64_t start = i * outer.a + h * kWidth;
      naive_gemm<T>(g, {.a = &q[start], .b = &k[start], .addend = &mask[i * kScores]},
                    &expected[(i * kHeads + h) * kScores]);
    }
  }
  on_every_target([&] {
    const Reals<T> c(kBatch * outer.c);
    gemm_batched<T>(g, {.a = q.data(), .b = k.data(), .c = c.data(), .addend = mask.data()}, outer, inner);
    EXPECT_TRUE(close_to(c, expected, in_precision_of<T>(2e-6)));
  });
}

}  // namespace
}  // namespace backflow::kernels
