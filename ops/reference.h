// What the reference kernels have in common. They compute in the widest type of each kind and round once.
#pragma once

#include <array>
#include <cmath>

#include "graph/primitive.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"

namespace backflow {

/// Some of the elements of a tensor: the offset of the first, and the step along each axis of `shape`.
struct Strided {
  /// All of a tensor.
  explicit Strided(const Shape& whole);
  /// A tensor of shape `from`, repeated to the shape `to`.
  static Strided broadcast(const Shape& from, const Shape& to);

  Shape shape;
  std::array<int64_t, Shape::kMaxRank> strides{};
  int64_t offset = 0;
};

Tensor read_strided(const Tensor& source, const Strided& part);
void write_strided(Tensor& target, const Strided& part, const Tensor& source);
/// As write_strided(), but adds.
void add_strided(DType dtype, void* target, const Strided& part, const void* source);
inline void add_strided(Tensor& target, const Strided& part, const Tensor& source) {
  add_strided(target.dtype(), target.mutable_bytes(), part, source.bytes());
}
Tensor broadcast_to(const Tensor& source, const Shape& shape);

/// Calls `visit(offset)` for each element of `part`, in order.
template <class Visit>
void for_each_offset(const Strided& part, Visit visit) {
  std::array<int64_t, Shape::kMaxRank> position{};
  int64_t offset = part.offset;
  const CancellationPoll poll;
  for (int64_t left = part.shape.size(); left > 0; --left) {
    poll();
    visit(offset);
    for (int axis = part.shape.rank() - 1; axis >= 0; --axis) {
      offset += part.strides[axis];
      if (++position[axis] < part.shape[axis]) break;
      offset -= part.strides[axis] * std::exchange(position[axis], 0);
    }
  }
}

/// A shape seen as [outer, length, inner] around an axis.
struct Around {
  Around(const Shape& shape, int axis);

  int64_t outer;
  int64_t length;
  int64_t inner;
};

/// Calls `function(T{})` with the type in which to compute on `dtype`: double, uint64_t or int64_t.
template <class Function>
decltype(auto) dispatch_wide(DType dtype, Function&& function) {
  if (is_float(dtype)) return function(double{});
  if (dtype == DType::kUint64) return function(uint64_t{});
  return function(int64_t{});
}

/// The elements of a tensor, converted to T. Reading them, or those of a Result, is where a slow kernel is cancelled.
template <class T>
class Elements {
 public:
  explicit Elements(const Tensor& tensor) : tensor_(tensor.cast(dtype_of<T>())), data_(tensor_.data<T>()) {}
  T operator[](int64_t i) const {
    poll_();
    return data_[i];
  }
  int64_t size() const { return tensor_.size(); }

 private:
  Tensor tensor_;
  const T* data_;
  CancellationPoll poll_;
};

/// A result under construction, which starts as zeros.
template <class T>
class Result {
 public:
  explicit Result(const Shape& shape)
      : tensor_(Tensor::zeros(dtype_of<T>(), shape)), data_(tensor_.mutable_data<T>()) {}
  T& operator[](int64_t i) {
    poll_();
    return data_[i];
  }
  int64_t size() const { return tensor_.size(); }
  operator const Tensor&() const { return tensor_; }

 private:
  Tensor tensor_;
  T* data_;
  CancellationPoll poll_;
};

/// Integer arithmetic wraps around, where plain signed arithmetic would be undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
inline constexpr auto kWrappingAdd = []<class T>(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); };
inline constexpr auto kWrappingSub = []<class T>(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); };
inline constexpr auto kWrappingMul = []<class T>(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); };
inline constexpr auto kQuotient = []<class T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) fail("integer division by zero");
    if (std::is_signed_v<T> && b == T(-1)) return kWrappingSub(T{0}, a);
  }
  return a / b;
};
/// Both let a NaN win.
inline constexpr auto kLarger = []<class T>(T a, T b) { return a >= b || std::isnan(a) ? a : b; };
inline constexpr auto kSmaller = []<class T>(T a, T b) { return a <= b || std::isnan(a) ? a : b; };

/// A function of two numbers in each wide type, made from a generic lambda.
struct BinaryFunction {
  template <class Generic>
  constexpr BinaryFunction(Generic function) : real(function), natural(function), integer(function) {}
  double operator()(double a, double b) const { return real(a, b); }
  uint64_t operator()(uint64_t a, uint64_t b) const { return natural(a, b); }
  int64_t operator()(int64_t a, int64_t b) const { return integer(a, b); }

  double (*real)(double, double);
  uint64_t (*natural)(uint64_t, uint64_t);
  int64_t (*integer)(int64_t, int64_t);
};

/// Applies `function` with broadcasting. The result has the wide type.
Tensor combine(const Tensor& a, const Tensor& b, const Shape& shape, const BinaryFunction& function);
/// Applies `function` to input 0, as doubles.
void map_reals(Evaluation& node, double (*function)(double));
/// The same, as a reference kernel.
template <double (*Function)(double)>
void of_reals(Evaluation& node) {
  map_reals(node, Function);
}
/// Applies `function` to inputs 0 and 1.
inline void map_pairs(Evaluation& node, const BinaryFunction& function) {
  node.set(combine(node.input(0), node.input(1), node.shape(), function));
}

/// The reference kernel of views and casts: storing the input does the work.
inline void pass_on(Evaluation& node) { node.set(node.input(0)); }

}  // namespace backflow
