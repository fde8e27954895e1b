#include "kernels/integer_gemm.h"

#include <algorithm>

#include "tests/kernels/harness.h"

namespace backflow::test {
namespace {

TEST(IntegerGemm, IsExactForAllBytes) {
  on_every_target([] {
    for (int trial = 0; trial < 24; ++trial) {
      const kernels::IntegerGemm product{
          random_between(1, 30), random_between(1, 100), random_between(1, trial < 20 ? 70 : 900),
          trial % 2 == 0,        trial % 4 < 2,          trial % 3 == 0,
          trial % 5 == 0};
      const auto [m, n, k, a_is_signed, b_is_signed, one_for_a, one_for_b] = product;
      // Half are extremes, where an instruction that saturates would go wrong.
      const auto draw = [](int64_t count, bool is_signed) {
        std::vector<int32_t> numbers(count);
        for (int32_t& x : numbers)
          x = static_cast<int32_t>(std::clamp<int64_t>(random_between(-128, 383), 0, 255) - (is_signed ? 128 : 0));
        return numbers;
      };
      const std::vector<int32_t> a = draw(m * k, a_is_signed), b = draw(k * n, b_is_signed);
      const std::vector<int32_t> a_zeros = draw(one_for_a ? 1 : m, a_is_signed),
                                 b_zeros = draw(one_for_b ? 1 : n, b_is_signed);
      std::vector<int32_t> expected(m * n), actual(m * n);
      for (int64_t i = 0; i < m * n; ++i) {
        for (int64_t p = 0; p < k; ++p)
          expected[i] +=
              (a[i / n * k + p] - a_zeros[one_for_a ? 0 : i / n]) * (b[p * n + i % n] - b_zeros[one_for_b ? 0 : i % n]);
      }
      const std::vector<uint8_t> a_bytes(a.begin(), a.end()), b_bytes(b.begin(), b.end());
      std::vector<int8_t> packed(kernels::packed_bytes_size(product), 1);
      kernels::pack_bytes(product, b_bytes.data(), packed.data());
      kernels::integer_gemm(product, {a_bytes.data(), a_zeros.data(), packed.data(), b_zeros.data(), actual.data()});
      ASSERT_EQ(actual, expected) << m << " x " << n << " x " << k;
    }
  });
}

}  // namespace
}  // namespace backflow::test
