// Matrix products of float or double. All matrices are row-major.
#pragma once

#include <cstdint>

namespace backflow::kernels {

struct Epilogue;

enum class Activation : uint8_t { kNone, kRelu, kTanh, kSigmoid };

/// C[m, n] = activation(alpha * op(A)[m, k] * op(B)[k, n] + addend[m, n] + bias[n]).
struct Gemm {
  int64_t m = 0, n = 0, k = 0;
  bool transpose_a = false;  ///< A is stored as [k, m].
  bool transpose_b = false;  ///< B is stored as [n, k].
  double alpha = 1;
  Activation activation = Activation::kNone;
  /// Elements from one stored row to the next. 0 means that the rows lie end to end.
  int64_t lda = 0, ldb = 0, ldc = 0, ld_addend = 0;
  bool addend_is_column = false;  ///< It is [m, 1], and is added to every column.
};

/// `addend` may be `c` itself, with the same leading dimension. Nothing else may overlap `c`. It is added once, to the
/// whole product.
template <class T = float>
struct GemmOperands {
  const T* a = nullptr;
  const T* b = nullptr;
  T* c = nullptr;
  const T* bias = nullptr;             ///< Optional.
  const T* addend = nullptr;           ///< Optional.
  const Epilogue* epilogue = nullptr;  ///< Optional, but not for a batch. It comes after the activation.
};

template <class T = float>
void gemm(const Gemm& product, const GemmOperands<T>& operands);

/// How many elements pack_b() writes. They are read fastest when aligned to 64 bytes.
template <class T = float>
int64_t packed_b_size(const Gemm& product);
/// Lays B out for gemm_packed(). Only n, k, transpose_b and ldb matter, so one packing serves any m.
template <class T = float>
void pack_b(const Gemm& product, const T* b, T* packed);
/// As gemm(), where `operands.b` was written by pack_b().
template <class T = float>
void gemm_packed(const Gemm& product, const GemmOperands<T>& operands);

/// One axis of a batch: its length, and the elements from one matrix to the next. A stride of 0 repeats an input.
struct BatchAxis {
  int64_t count = 1;
  int64_t a = 0, b = 0, c = 0, addend = 0;
};

/// A product for each point of `outer` by `inner`, all with the same bias. The second axis reaches the heads of a
/// [batch, token, head, width] tensor where they lie.
template <class T = float>
void gemm_batched(const Gemm& product, const GemmOperands<T>& operands, const BatchAxis& outer,
                  const BatchAxis& inner = {});

}  // namespace backflow::kernels
