// Exact products of matrices of bytes, as quantised models have them. All matrices are row-major.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// C[m, n] = (A[m, k] - a zero point for each row) * (B[k, n] - one for each column). Sums wrap around.
struct IntegerGemm {
  int64_t m = 0, n = 0, k = 0;
  bool a_is_signed = false;
  bool b_is_signed = false;
  bool one_zero_for_a = false;  ///< All rows share it.
  bool one_zero_for_b = false;
};

struct IntegerOperands {
  const void* a;
  const int32_t* a_zeros;  ///< From -128 to 255.
  const int8_t* packed_b;
  const int32_t* b_zeros;
  int32_t* c;
};

/// Only n, k and b_is_signed matter to these two.
int64_t packed_bytes_size(const IntegerGemm& product);
void pack_bytes(const IntegerGemm& product, const void* b, int8_t* packed);

void integer_gemm(const IntegerGemm& product, const IntegerOperands& operands);

}  // namespace backflow::kernels
