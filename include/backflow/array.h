// Arrays, and the operators on them. A call computes at once or, inside a trace, appends to the net being traced.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <backflow/net.h>
#include <backflow/tensor.h>

namespace backflow {

namespace detail {
struct Inside;
struct ParameterState;
struct Traced;
struct Widening;
}  // namespace detail

/// An immutable tensor or, inside a trace, a stand-in for the one that the net will compute.
///
/// One made of a plain C++ number takes the element type of the array that it meets. Integers that meet floats become
/// floats, but float32 and float64 never mix unless you cast. What is float32 only for want of any float array,
/// as `where(c, 0.1, 0.2)` is, is computed afresh in float64 if it meets that type or is cast to it.
class Array {
 public:
  Array() = default;
  Array(Tensor tensor) : tensor_(std::move(tensor)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Array(T number)
      : tensor_(Tensor::scalar<std::conditional_t<std::integral<T> && !std::same_as<T, bool>, int64_t, T>>(number)),
        is_number_(!std::same_as<T, bool>) {}

  bool is_traced() const { return traced_ != nullptr; }
  DType dtype() const;
  int rank() const;
  /// Throws if a dimension is not known until the net runs, so that none is frozen into a trace by mistake.
  const Shape& shape() const;
  /// One dimension, as an integer that stays traced.
  Array size(int axis) const;

  /// These three need the elements, so they throw for a traced array.
  const Tensor& tensor() const;
  template <class T>
  T item() const {
    return tensor().item<T>();
  }
  explicit operator bool() const;

  /// take() along the first axis.
  Array operator[](const Array& indices) const;

  /// The same array, marked for its use as an argument. Unmarked floats need a gradient. Results are unmarked.
  Array without_gradient() const;
  /// No backward pass is built for a call with such an argument.
  Array inference_only() const;

 private:
  friend struct detail::Inside;

  Tensor tensor_;
  std::shared_ptr<const detail::Traced> traced_;
  bool is_number_ = false;
  char mark_ = 'r';
  std::shared_ptr<const detail::Widening> widening_;
};

using Arrays = std::vector<Array>;

/// As for a Tensor, or "traced float32[?, 3]".
std::string to_string(const Array& x);

/// A named tensor that may change. Copies are handles to the same one. A trace does not freeze it: each run reads its
/// present value, and repeats what the function did to it.
class Parameter {
 public:
  /// One that is not `trained` gets no gradient, as with a running mean.
  Parameter(std::string name, Tensor value, bool trained = true);

  /// With the names of the modules around it: "features.0.weight".
  std::string name() const;
  operator Array() const;
  /// The present value. Not for use inside a trace.
  Tensor tensor() const;
  /// The value must have the parameter's element type and shape.
  void set(const Array& value) const;
  void set_dtype(DType dtype) const;

  bool is_trained() const;
  void set_trained(bool trained) const;

 private:
  friend struct detail::Inside;

  std::shared_ptr<detail::ParameterState> state_;
};

/// Until the guard ends, this thread's operators belong to one more level of scope.
class NameScope {
 public:
  explicit NameScope(std::string_view name);
  NameScope(const NameScope&) = delete;
  NameScope& operator=(const NameScope&) = delete;
  ~NameScope();

 private:
  size_t outer_length_;
};

/// Any operator that a net may hold, other than control flow: `call({.type = "Elu"}, {x})`.
Arrays call(Operator op, const Arrays& inputs, size_t output_count = 1);

/// Dimensions, each a number or a traced size: `{x.size(0), 3}`.
struct Sizes : Arrays {
  Sizes() = default;
  Sizes(std::initializer_list<Array> sizes) : Arrays(sizes) {}
  Sizes(const Shape& shape) : Arrays(shape.begin(), shape.end()) {}
};
/// Negative axes count from the end.
using Axes = std::vector<int64_t>;

// Making arrays.

/// A scalar or a traced size, or a list of them. By default, plain numbers become float32 or int64.
Array as_tensor(const Array& scalar, std::optional<DType> dtype = {});
Array as_tensor(std::initializer_list<Array> list, std::optional<DType> dtype = {});
template <class T>
  requires std::is_arithmetic_v<T>
Array as_tensor(const std::vector<T>& list, std::optional<DType> dtype = {}) {
  return as_tensor(Tensor::from({std::ssize(list)}, list), dtype);
}
Array zeros(const Sizes& shape, DType dtype = DType::kFloat32);
Array ones(const Sizes& shape, DType dtype = DType::kFloat32);
Array zeros_like(const Array& x);
Array ones_like(const Array& x);
/// 0, 1 and so on, up to but without `stop`.
Array arange(const Array& stop);

/// Restarts this thread's random sequence, which layers and compiled functions draw from too.
void seed_random(uint64_t seed);
/// In [0, 1).
Array random_uniform(const Sizes& shape, DType dtype = DType::kFloat32);
Array random_normal(const Sizes& shape, DType dtype = DType::kFloat32);

// Elementwise, with NumPy's broadcasting. Integers divide as in C++. Both sides of && and || are computed.

Array operator-(const Array& x);
Array operator+(const Array& x, const Array& y);
Array operator-(const Array& x, const Array& y);
Array operator*(const Array& x, const Array& y);
Array operator/(const Array& x, const Array& y);
Array operator%(const Array& x, const Array& y);
inline Array& operator+=(Array& x, const Array& y) { return x = x + y; }
inline Array& operator-=(Array& x, const Array& y) { return x = x - y; }
inline Array& operator*=(Array& x, const Array& y) { return x = x * y; }
inline Array& operator/=(Array& x, const Array& y) { return x = x / y; }
Array operator==(const Array& x, const Array& y);
Array operator!=(const Array& x, const Array& y);
Array operator<(const Array& x, const Array& y);
Array operator<=(const Array& x, const Array& y);
inline Array operator>(const Array& x, const Array& y) { return y < x; }
inline Array operator>=(const Array& x, const Array& y) { return y <= x; }
Array operator!(const Array& x);
Array operator&&(const Array& x, const Array& y);
Array operator||(const Array& x, const Array& y);
// Without these, a C++ bool on one side would make the built-in operators fit just as well.
inline Array operator&&(const Array& x, bool y) { return x && Array(y); }
inline Array operator&&(bool x, const Array& y) { return Array(x) && y; }
inline Array operator||(const Array& x, bool y) { return x || Array(y); }
inline Array operator||(bool x, const Array& y) { return Array(x) || y; }

Array abs(const Array& x);
Array sign(const Array& x);
Array floor(const Array& x);
Array ceil(const Array& x);
Array exp(const Array& x);
Array log(const Array& x);
Array sqrt(const Array& x);
Array sin(const Array& x);
Array cos(const Array& x);
Array tanh(const Array& x);
Array erf(const Array& x);
Array sigmoid(const Array& x);
Array softplus(const Array& x);
Array relu(const Array& x);
Array pow(const Array& x, const Array& y);
Array maximum(const Array& x, const Array& y);
Array minimum(const Array& x, const Array& y);
/// Computes both sides, unlike cond().
Array where(const Array& condition, const Array& yes, const Array& no);
Array cast(const Array& x, DType dtype);
Array stop_gradient(const Array& x);

// Along the axes, or along all if none is given.

Array sum(const Array& x, const Axes& axes = {}, bool keep_dims = false);
Array mean(const Array& x, const Axes& axes = {}, bool keep_dims = false);
Array prod(const Array& x, const Axes& axes = {}, bool keep_dims = false);
Array amax(const Array& x, const Axes& axes = {}, bool keep_dims = false);
Array amin(const Array& x, const Axes& axes = {}, bool keep_dims = false);

Array argmax(const Array& x, int axis = -1);
Array softmax(const Array& x, int axis = -1);
Array log_softmax(const Array& x, int axis = -1);
/// The mean over the rows of `logits` of -log(softmax) at each row's class.
Array cross_entropy(const Array& logits, const Array& classes);
/// As in NumPy: either side may be a vector or a batch of matrices.
Array matmul(const Array& a, const Array& b);

// Rearranging.

/// One size may be -1, for what is left.
Array reshape(const Array& x, const Sizes& shape);
/// By default it reverses the axes.
Array transpose(const Array& x, const Axes& order = {});
Array expand_dims(const Array& x, int axis);
Array squeeze(const Array& x, int axis);
Array broadcast_to(const Array& x, const Sizes& shape);
Array concatenate(const Arrays& parts, int axis = 0);
Array stack(const Arrays& parts, int axis = 0);
/// [start, stop) of one axis. Negative bounds count from the end, and both are clamped.
Array slice(const Array& x, const Array& start, const Array& stop, int axis = 0);
/// The slices at these places of the axis. Negative ones count from the end.
Array take(const Array& x, const Array& indices, int axis = 0);

}  // namespace backflow
