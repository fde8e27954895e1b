#include "ops/reference.h"

#include <cstring>

#include "kernels/optimizers.h"
#include "kernels/work.h"
#include "runtime/dispatch.h"

namespace backflow {
namespace {

// Calls `copy(dense_byte, strided_byte, bytes)` for each run of elements that lie end to end.
template <class Copy>
void walk_runs(const Strided& part, size_t element, size_t dense, Copy copy) {
  int rank = part.shape.rank();
  int64_t run = 1;
  while (rank > 0 && (part.strides[rank - 1] == run || part.shape[rank - 1] == 1)) run *= part.shape[--rank];
  Strided starts = part;
  starts.shape = Shape(std::span(part.shape.begin(), rank));

  const auto walk = [&](auto bytes) {
    for_each_offset(starts, [&](int64_t offset) {
      copy(dense, offset * element, bytes);
      dense += bytes;
    });
  };
  if (run * element == sizeof(float)) return walk(std::integral_constant<size_t, sizeof(float)>());
  walk(run * element);
}

// The same, with the outermost axis shared among threads.
template <class Copy>
void for_each_run(const Strided& part, size_t element, Copy copy) {
  const int64_t size = part.shape.size();
  if (size == 0) return;
  if (size < 2 * kernels::kTaskWork) return walk_runs(part, element, 0, copy);
  int axis = 0;
  while (part.shape[axis] == 1) ++axis;
  kernels::for_ranges(part.shape[axis], size, 1, [&](kernels::Range range) {
    Strided piece = part;
    piece.shape[axis] = range.size();
    piece.offset += range.begin * part.strides[axis];
    walk_runs(piece, element, range.begin * (size / part.shape[axis]) * element, copy);
  });
}

}  // namespace

Strided::Strided(const Shape& whole) : shape(whole) {
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
}

Strided Strided::broadcast(const Shape& from, const Shape& to) {
  const Strided source(from);
  Strided part(to);
  for (int axis = 0; axis < to.rank(); ++axis) {
    const int own = axis - (to.rank() - from.rank());
    part.strides[axis] = own < 0 || from[own] == 1 ? 0 : source.strides[own];
  }
  return part;
}

Tensor read_strided(const Tensor& source, const Strided& part) {
  Tensor result = Tensor::uninitialized(source.dtype(), part.shape);
  auto* to = static_cast<char*>(result.mutable_bytes());
  const auto* from = static_cast<const char*>(source.bytes());
  for_each_run(part, size_of(source.dtype()),
               [=](size_t dense, size_t strided, auto bytes) { std::memcpy(to + dense, from + strided, bytes); });
  return result;
}

void write_strided(Tensor& target, const Strided& part, const Tensor& source) {
  auto* to = static_cast<char*>(target.mutable_bytes());
  const auto* from = static_cast<const char*>(source.bytes());
  for_each_run(part, size_of(source.dtype()),
               [=](size_t dense, size_t strided, auto bytes) { std::memcpy(to + strided, from + dense, bytes); });
}

void add_strided(DType dtype, void* target, const Strided& part, const void* source) {
  using AddRun = void (*)(void* to, const void* from, size_t count);
  const AddRun add = dispatch(dtype, []<class T>(T) -> AddRun {
    return [](void* to, const void* from, size_t count) {
      T* const sums = static_cast<T*>(to);
      const T* const terms = static_cast<const T*>(from);
      if constexpr (std::is_floating_point_v<T>) {
        // At that rate it is an exact sum.
        if (count > 1) return kernels::sgd_update(static_cast<int64_t>(count), -1, terms, sums);
      }
      std::transform(sums, sums + count, terms, sums, kWrappingAdd);
    };
  });
  auto* to = static_cast<char*>(target);
  const auto* from = static_cast<const char*>(source);
  const size_t element = size_of(dtype);
  // With elements of one byte, the walk counts elements.
  for_each_run(part, 1, [=](size_t dense, size_t strided, size_t count) {
    add(to + strided * element, from + dense * element, count);
  });
}

Tensor broadcast_to(const Tensor& source, const Shape& shape) {
  if (source.size() == shape.size()) return source.reshaped(shape);
  return read_strided(source, Strided::broadcast(source.shape(), shape));
}

Around::Around(const Shape& shape, int axis)
    : outer(product(shape, 0, axis)), length(shape[axis]), inner(product(shape, axis + 1, shape.rank())) {}

Tensor combine(const Tensor& a, const Tensor& b, const Shape& shape, const BinaryFunction& function) {
  return dispatch_wide(a.dtype(), [&]<class T>(T) -> Tensor {
    const Elements<T> x(broadcast_to(a, shape));
    const Elements<T> y(broadcast_to(b, shape));
    Result<T> result(shape);
    for (int64_t i = 0; i < result.size(); ++i) result[i] = function(x[i], y[i]);
    return result;
  });
}

void map_reals(Evaluation& node, double (*function)(double)) {
  const Elements<double> x(node.input(0));
  Result<double> y(node.shape());
  for (int64_t i = 0; i < y.size(); ++i) y[i] = function(x[i]);
  node.set(y);
}

}  // namespace backflow
