// What the forms of a matrix product share: its description, the sizes of caches, and the packing of B.
#if defined(BACKFLOW_KERNELS_GEMM_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_PRODUCT_INL_H
#undef BACKFLOW_KERNELS_GEMM_PRODUCT_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_PRODUCT_INL_H
#endif

#include <algorithm>

#include "kernels/epilogue.h"
#include "kernels/gemm.h"
#include "kernels/gemm_blocks-inl.h"
#include "kernels/math-inl.h"
#include "kernels/transpose-inl.h"
#include "kernels/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

constexpr int64_t kBlockDepth = 256;
template <class T>
constexpr int64_t kBlockSize = 192 * 1024 / sizeof(T);
template <class T>
constexpr int64_t kFirstLevelSize = 24 * 1024 / sizeof(T);
/// An operand of more elements is unlikely to be in the second-level cache.
template <class T>
constexpr int64_t kDistantSize = 256 * 1024 / sizeof(T);
/// Rows that the prefetcher can follow at once.
constexpr int64_t kStreams = 32;

/// A product with nothing left implicit.
template <class T>
struct Product {
  int64_t m, n, k;
  Strip<T> a;
  /// Element (p, j) of B is b[p * b_depth_stride + j * b_column_stride]. If B is packed, that holds for the first
  /// column of each panel.
  const T* b;
  int64_t b_depth_stride, b_column_stride;
  bool packed;
  Destination<T> to;
  Activation activation;
  const Epilogue* epilogue;
  /// Of the whole product, even in a part of it: B is unlikely to be left in the threads' caches from its last use.
  bool is_b_distant;
  int64_t first;  ///< Of the elements of the whole C, for the epilogue.

  /// Whether finish() has anything to do.
  [[nodiscard]] bool is_unfinished() const {
    return epilogue != nullptr || activation == Activation::kTanh || activation == Activation::kSigmoid;
  }

  [[nodiscard]] Product part(Range rows, Range columns) const {
    Product part = *this;
    part.m = rows.size();
    part.n = columns.size();
    part.a.data += rows.begin * a.row_stride;
    part.b += columns.begin * b_column_stride;
    part.to = to.at(rows.begin, columns.begin);
    part.first += rows.begin * to.ldc + columns.begin;
    return part;
  }
};

template <class T>
HWY_INLINE Product<T> resolve(const Gemm& g, const GemmOperands<T>& operands, bool packed) {
  const auto given_or = [](int64_t given, int64_t dense) { return given != 0 ? given : dense; };
  return {.m = g.m,
          .n = g.n,
          .k = g.k,
          .a = g.transpose_a ? Strip<T>{operands.a, 1, given_or(g.lda, g.m)}
                             : Strip<T>{operands.a, given_or(g.lda, g.k), 1},
          .b = operands.b,
          .b_depth_stride = packed          ? kPanelWidthOf<T>
                            : g.transpose_b ? 1
                                            : given_or(g.ldb, g.n),
          .b_column_stride = packed          ? g.k
                             : g.transpose_b ? given_or(g.ldb, g.k)
                                             : 1,
          .packed = packed,
          .to = {operands.c, operands.addend, operands.bias, given_or(g.ldc, g.n),
                 given_or(g.ld_addend, g.addend_is_column ? 1 : g.n), static_cast<T>(g.alpha),
                 g.activation == Activation::kRelu, g.addend_is_column && g.n > 1},
          .activation = g.activation,
          .epilogue = operands.epilogue,
          .is_b_distant =
              g.k * g.n > 2 * kDistantSize<T> && (packed || (g.m + g.n) * g.k + g.m * g.n > 6 * kDistantSize<T>)};
}

/// What is done to C after it has been stored: the costly activations, and the epilogue.
template <class T>
void finish(const Product<T>& p) {
  const bool dense = p.to.ldc == p.n;
  const int64_t rows = dense ? 1 : p.m, count = dense ? p.m * p.n : p.n;
  for (int64_t i = 0; i < rows; ++i) {
    T* c = p.to.c + i * p.to.ldc;
    if (p.activation == Activation::kTanh) map_bundles<tanh>(count, c, c);
    if (p.activation == Activation::kSigmoid) map_bundles<sigmoid>(count, c, c);
  }
  if (const Epilogue* then = p.epilogue)
    then->program->run_block({{p.first, p.first + count}, rows, p.to.ldc}, then->inputs, then->broadcasts,
                             then->outputs);
}

/// Turns a panel's worth of rows into columns. It reads whole cache lines, in case the rows evict one another.
template <class T>
HWY_INLINE void pack_transposed(const T* b, int64_t ldb, int64_t depth, T* out) {
  const hn::CappedTag<T, 2 * kSide<T>> d;
  const int64_t whole = depth / kLineOf<T> * kLineOf<T>;
  for (int64_t j = 0; j < kPanelWidthOf<T>; j += hn::MaxLanes(d)) {
    for (int64_t p = 0; p < whole; p += kSide<T>)
      transpose_strip(d, b + j * ldb + p, ldb, out + p * kPanelWidthOf<T> + j, kPanelWidthOf<T>);
  }
  if (whole < depth)
    transpose_strided(kPanelWidthOf<T>, depth - whole, b + whole, ldb, out + whole * kPanelWidthOf<T>,
                      kPanelWidthOf<T>);
}

/// Copies a block of B into panels that lie end to end, with zeros after the last column, to the end of its vector.
template <class T>
void pack_panels(const Product<T>& p, Range depths, Range columns, T* out) {
  const int64_t depth = depths.size(), n = columns.size(), whole = n / kPanelWidthOf<T> * kPanelWidthOf<T>;
  const T* b = p.b + depths.begin * p.b_depth_stride + columns.begin * p.b_column_stride;
  if (p.b_column_stride != 1) {
    const int64_t ldb = p.b_column_stride;
    for (int64_t j = 0; j < whole; j += kPanelWidthOf<T>) pack_transposed(b + j * ldb, ldb, depth, out + j * depth);
    if (whole == n) return;
    std::fill_n(out + whole * depth, depth * kPanelWidthOf<T>, T{0});
    transpose_strided(n - whole, depth, b + whole * ldb, ldb, out + whole * depth, kPanelWidthOf<T>);
    return;
  }
  // A few rows at a time, so that both the reads and the writes run along memory.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t ldb = p.b_depth_stride;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t last = std::min(depth, first + kRowsAtOnce);
    for (int64_t j = 0; j < whole; j += kPanelWidthOf<T>) {
      for (int64_t row = first; row < last; ++row) {
        BACKFLOW_UNROLL
        for (int64_t v = 0; v < kPanelWidthOf<T>; v += kLanesOf<T>)
          store(load(b + row * ldb + j + v), out + j * depth + row * kPanelWidthOf<T> + v);
      }
    }
    for (int64_t j = whole; j < n; j += kLanesOf<T>) {
      for (int64_t row = first; row < last; ++row) {
        store(load_up_to(b + row * ldb + j, n - j), out + whole * depth + row * kPanelWidthOf<T> + j - whole);
      }
    }
  }
}

/// Room for the subtotals of so many rows and columns of C. In C itself they would lie far apart, and the processor
/// would fetch beyond them what another thread is writing.
template <class T>
Subtotals<T> subtotals_for(int64_t rows, int64_t columns) {
  thread_local Scratch<T> scratch;
  const int64_t stride = round_up(columns, kLineOf<T>);
  return {scratch.reserve(rows * stride), stride};
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
