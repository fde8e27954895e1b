#include "kernels/gemm.h"

#include <atomic>
#include <tuple>

#include "kernels/both_floats.h"
#include "kernels/small_gemm.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm.cc"
#include <hwy/foreach_target.h>

#include "kernels/gemm_alone-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// In the unit of kTaskWork. A thin product is bound by reading B or writing C.
template <class T>
int64_t work_of(int64_t m, int64_t n, int64_t k) {
  return (m + 4) * n * (k + 4) / kLanesOf<T>;
}

/// For a product that is much deeper than its result is large, as is the gradient of a weight over a batch. Nothing is
/// packed twice, and each thread reads the rows that it has just made.
template <class T>
void multiply_in_slices(const Product<T>& p, int64_t tasks) {
  thread_local Scratch<T> scratch;
  const int64_t size = round_up(p.m * p.n, kLineOf<T>);
  T* const sums = scratch.reserve(tasks * size);
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    const Range depths = piece(p.k, tasks, task);
    Product<T> slice = p;
    slice.k = depths.size();
    slice.a.data += depths.begin * p.a.depth_stride;
    slice.b += depths.begin * p.b_depth_stride;
    slice.to = {.c = sums + task * size, .ldc = p.n, .alpha = 1};
    slice.activation = Activation::kNone;
    slice.epilogue = nullptr;
    multiply_alone(slice);
  });
  for_ranges(p.m, 2 * tasks * size, 1, [&](Range rows) HWY_ATTR {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      for (int64_t j = 0; j < p.n; j += kLanesOf<T>) {
        VectorOf<T> sum = zero<T>();
        for (int64_t task = 0; task < tasks; ++task) sum += load_up_to(sums + task * size + i * p.n + j, p.n - j);
        p.to.write(sum, i, j, p.n - j);
      }
    }
    if (p.is_unfinished()) finish(p.part(rows, {0, p.n}));
  });
}

template <class T>
void multiply(const Gemm& g, const GemmOperands<T>& operands, bool packed) {
  if (g.m == 0 || g.n == 0) return;
  const Product<T> p = resolve(g, operands, packed);
  const int64_t panels = divide_up(p.n, kPanelWidthOf<T>), strips = divide_up(p.m, kTileRows);
  const int64_t afterwards = p.epilogue == nullptr ? 0 : p.epilogue->program->work(p.m * p.n);
  const int64_t tasks = task_count(work_of<T>(p.m, p.n, p.k) + afterwards, panels * strips);
  if (tasks == 1) return multiply_alone(p);
  if (g.transpose_a && p.k >= tasks * std::max(p.m, p.n)) return multiply_in_slices(p, tasks);

  // Each thread fetches and packs its own columns of B, so cutting rows repeats that work; but it keeps the rows of C,
  // and of a weight that is being updated, with the thread that next reads them. Where threads share a row of C, each
  // also fetches some of what the other is writing.
  const int64_t rows_for_b = p.is_b_distant ? 8 : packed ? 2 : 4;
  int64_t row_parts = 1, column_parts = 1, least = INT64_MAX;
  for (int64_t across = 1; across <= std::min(tasks, panels); ++across) {
    const int64_t down = std::min(tasks / across, strips), columns = divide_up(panels, across) * kPanelWidthOf<T> + 8;
    const int64_t sharing = across == 1 ? 0 : p.is_b_distant ? 32 * 16 : columns;
    const int64_t cost = (divide_up(p.m, down) + rows_for_b) * (32 * columns + sharing);
    if (cost < least) std::tie(least, row_parts, column_parts) = std::tuple(cost, down, across);
  }
  const auto multiply_part = [&](int64_t part) HWY_ATTR {
    multiply_alone(p.part(piece(p.m, row_parts, part / column_parts),
                          piece(p.n, column_parts, part % column_parts, kPanelWidthOf<T>)));
  };
  // Parts of this length cost next to nothing more. If there are many, as for a vocabulary, threads take them as they
  // come free, so that one that is slowed holds nobody up. The parts, and so the bits, do not depend on who takes them.
  constexpr int64_t kLength = 1536, kFewestForEach = 8;
  const int64_t parts_along = std::max(p.m, p.n) / kLength / tasks * tasks;
  if (parts_along < kFewestForEach * tasks || !p.is_b_distant)
    return parallel_for(row_parts * column_parts, multiply_part);
  row_parts = p.m > p.n ? parts_along : 1;
  column_parts = p.m > p.n ? 1 : parts_along;
  std::atomic<int64_t> next = 0;
  parallel_for(tasks, [&](int64_t /*task*/) HWY_ATTR {
    for (int64_t part = next++; part < parts_along; part = next++) {
      stop_if_cancelled();
      multiply_part(part);
    }
  });
}

template <class T>
void fetch_operands(const Product<T>& p) {
  const auto fetch = [](const T* data, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride)
                         HWY_ATTR {
                           (column_stride == 1 ? Lookahead(data, rows, columns, row_stride, 1)
                                               : Lookahead(data, columns, rows, column_stride, 1))
                               .fetch_some();
                         };
  fetch(p.b, p.k, p.n, p.b_depth_stride, p.b_column_stride);
  fetch(p.a.data, p.m, p.k, p.a.row_stride, p.a.depth_stride);
  fetch(p.to.c, p.m, p.n, p.to.ldc, 1);
}

template <class T>
void multiply_batch(const Gemm& g, const GemmOperands<T>& operands, const BatchAxis& outer, const BatchAxis& inner) {
  const int64_t count = outer.count * inner.count;

  const int64_t each = work_of<T>(g.m, g.n, g.k);
  const auto operands_at = [&](int64_t index) {
    const int64_t i = index / inner.count, j = index % inner.count;
    GemmOperands<T> one = operands;
    one.a += i * outer.a + j * inner.a;
    one.b += i * outer.b + j * inner.b;
    one.c += i * outer.c + j * inner.c;
    if (one.addend != nullptr) one.addend += i * outer.addend + j * inner.addend;
    return one;
  };
  if (is_small(g) && operands.bias == nullptr) {
    const SmallGemm<T> multiply_small(g);
    return for_ranges(count, count * each, 1, [&](Range range) HWY_ATTR {
      for (int64_t index = range.begin; index < range.end; ++index) multiply_small(operands_at(index));
    });
  }
  // A short product ends before the processor has learned where its rows lie.
  const int64_t size = g.m * g.k + g.k * g.n + g.m * g.n;
  const bool fetches = size < kDistantSize<T> / 2 && count * size >= kDistantSize<T>;
  for_ranges(count, is_even_split(count) || each < 2 * kTaskWork ? count * each : 0, 1, [&](Range range) HWY_ATTR {
    for (int64_t index = range.begin; index < range.end; ++index) {
      stop_if_cancelled();
      if (fetches) fetch_operands(resolve(g, operands_at(index), false));
      multiply(g, operands_at(index), false);
    }
  });
}

template <class T>
int64_t packed_size(const Gemm& g) {
  return round_up(g.n, kPanelWidthOf<T>) * g.k;
}

template <class T>
void pack(const Gemm& g, const T* b, T* packed) {
  const Product<T> p = resolve<T>(g, {.b = b}, false);
  for_ranges(p.n, p.n * p.k, kPanelWidthOf<T>,
             [&](Range columns) HWY_ATTR { pack_panels(p, {0, p.k}, columns, packed + columns.begin * p.k); });
}

BACKFLOW_FOR_BOTH_FLOATS(multiply);
BACKFLOW_FOR_BOTH_FLOATS(multiply_batch);
BACKFLOW_FOR_BOTH_FLOATS(packed_size);
BACKFLOW_FOR_BOTH_FLOATS(pack);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(multiply);
BACKFLOW_EXPORT_BOTH_FLOATS(multiply_batch);
BACKFLOW_EXPORT_BOTH_FLOATS(packed_size);
BACKFLOW_EXPORT_BOTH_FLOATS(pack);

template <class T>
void gemm(const Gemm& product, const GemmOperands<T>& operands) {
  BACKFLOW_DISPATCH(T, multiply)(product, operands, false);
}

template <class T>
int64_t packed_b_size(const Gemm& product) {
  return BACKFLOW_DISPATCH(T, packed_size)(product);
}

template <class T>
void pack_b(const Gemm& product, const T* b, T* packed) {
  BACKFLOW_DISPATCH(T, pack)(product, b, packed);
}

template <class T>
void gemm_packed(const Gemm& product, const GemmOperands<T>& operands) {
  BACKFLOW_DISPATCH(T, multiply)(product, operands, true);
}

template <class T>
void gemm_batched(const Gemm& product, const GemmOperands<T>& operands, const BatchAxis& outer,
                  const BatchAxis& inner) {
  BACKFLOW_DISPATCH(T, multiply_batch)(product, operands, outer, inner);
}

BACKFLOW_INSTANTIATE(gemm);
BACKFLOW_INSTANTIATE(packed_b_size);
BACKFLOW_INSTANTIATE(pack_b);
BACKFLOW_INSTANTIATE(gemm_packed);
BACKFLOW_INSTANTIATE(gemm_batched);

}  // namespace backflow::kernels
#endif
