#include "passes/sparse_steps.h"

#include <algorithm>

#include "kernels/rows.h"
#include "ops/updates.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

template <class T>
struct RowTerm {
  int64_t index;
  int64_t order;  // Rows of one index are added in the order in which they came.
  const T* row;
};

void infer_sum_rows(Inference& node) {
  Shape shape(node.args.integers("shape"));
  shape[0] = kUnknownDim;
  node.set(node.args.dtype("type"), shape);
  node.set(DType::kInt64, {kUnknownDim}, 1);
}

template <class T>
void list_rows(std::span<const Blob> term, int64_t width, std::vector<RowTerm<T>>& list) {
  if (!term[0].is_tensor() || !term[1].is_tensor()) return;
  const auto* row = term[0].tensor().data<T>();
  const std::span<const int64_t> indices = term[1].tensor().values<int64_t>();
  const int64_t* length = term[2].is_tensor() ? term[2].tensor().data<int64_t>() : nullptr;
  for (size_t i = 0; i < indices.size(); row += width) {
    for (const size_t end = i + (length == nullptr ? 1 : *length++); i < end; ++i) {
      list.push_back({indices[i], std::ssize(list), row});
    }
  }
}

template <class T>
void sum_rows_of(Args args, std::span<Blob> in, std::span<Blob> out) {
  Shape shape(args.integers("shape"));
  const int64_t width = product(shape, 1, shape.rank());
  thread_local std::vector<RowTerm<T>> list;
  list.clear();
  for (size_t i = 0; i < in.size(); i += 3) list_rows(in.subspan(i, 3), width, list);
  std::sort(list.begin(), list.end(), [](const RowTerm<T>& a, const RowTerm<T>& b) {
    return a.index != b.index ? a.index < b.index : a.order < b.order;
  });

  const int64_t count = shape[0] = std::ssize(list);
  Tensor rows = Tensor::uninitialized(dtype_of<T>(), shape);
  Tensor indices = Tensor::uninitialized(DType::kInt64, {count});
  auto* const sums = rows.mutable_data<T>();
  auto* const distinct = indices.mutable_data<int64_t>();
  int64_t used = 0;
  thread_local std::vector<const T*> repeats;
  for (auto term = list.begin(); term != list.end(); ++used) {
    distinct[used] = term->index;
    repeats.clear();
    for (; term != list.end() && term->index == distinct[used]; ++term) repeats.push_back(term->row);
    kernels::add_up_rows(width, repeats, sums + used * width);
  }
  std::fill(sums + used * width, sums + count * width, T{0});
  if (used > 0) std::fill(distinct + used, distinct + count, distinct[used - 1]);
  out[0] = std::move(rows);
  out[1] = std::move(indices);
}

void sum_rows(Args args, std::span<Blob> in, std::span<Blob> out) {
  (args.dtype("type") == DType::kFloat32 ? sum_rows_of<float> : sum_rows_of<double>)(args, in, out);
}

Kernel prepare_sparse_step(const Inference& node) {
  const size_t last = node.input_count() - 1;
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    const UpdateKernel<T> update(static_cast<UpdateRule>(node.args.integer("rule")), node, last);
    return [update, last, count = node.shape(last)[0]](const Operands& at) {
      const auto* const indices = at.in<int64_t>(last);
      const int64_t* const repeat = std::adjacent_find(indices, indices + count);
      update.on_rows(at, {indices, repeat == indices + count ? repeat : repeat + 1});
    };
  });
}

}  // namespace

constinit const Primitive kSumRows{
    .name = "SumRows",
    .inputs = {3, kMany},
    .outputs = 2,
    .infer = infer_sum_rows,
    .apply = sum_rows,
};

constinit const Primitive kSparseStep{
    .name = "SparseStep",
    .inputs = {4, 8},
    .outputs = {1, 3},
    .traits = kUpdate,
    .infer = infer_updated,
    // It is made only for operands that are there and fit, and `apply` tells the plan that it cannot fail.
    .reference = [](Evaluation&) { fail("a sparse step has no kernel for its inputs"); },
    .apply = [](Args, std::span<Blob>, std::span<Blob>) { fail("a sparse step lacks an operand"); },
    .prepare = prepare_sparse_step,
};

}  // namespace backflow
