#include <backflow/tensor.h>

#include <cmath>
#include <cstring>

#include "runtime/access.h"
#include "runtime/dispatch.h"
#include "runtime/fail.h"

namespace backflow {
std::string_view to_string(DType dtype) {
  constexpr std::array<std::string_view, 11> kNames{"float32", "float64", "int8",   "int16",  "int32", "int64",
                                                    "uint8",   "uint16",  "uint32", "uint64", "bool"};
  return kNames[static_cast<size_t>(dtype)];
}

int64_t Shape::size() const {
  constexpr int64_t kMostElements = int64_t{1} << 59;  // So that a size in bytes cannot overflow either.
  int64_t product = 1;
  bool empty = false;
  for (const int64_t dim : *this) {
    // -1 stands for a dimension that is not known, and so a shape that has no size.
    if (dim < 0)
      fail(dim == -1 ? Error::Kind::kMisuse : Error::Kind::kInvalid, "the shape has the negative dimension {}", dim);
    empty |= dim == 0;
    if (__builtin_mul_overflow(product, std::max<int64_t>(dim, 1), &product) || product > kMostElements) {
      fail("the shape {} has too many elements", to_string(*this));
    }
  }
  return empty ? 0 : product;
}

void Shape::too_many_dimensions() { fail("a tensor can have at most {} dimensions", kMaxRank); }

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const int64_t dim : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(dim);
  return text + "]";
}

Tensor Tensor::uninitialized(DType dtype, const Shape& shape) {
  Tensor tensor;
  tensor.size_ = shape.size();
  tensor.shape_ = shape;
  tensor.dtype_ = dtype;
  tensor.buffer_ = detail::Buffer(tensor.byte_size());
  return tensor;
}

Tensor Tensor::wrap(DType dtype, const Shape& shape, const void* memory, std::shared_ptr<const void> keeper) {
  if (shape.size() == 0) return uninitialized(dtype, shape);
  if (memory == nullptr || reinterpret_cast<uintptr_t>(memory) % size_of(dtype) != 0) {
    fail("the memory to wrap must not be null, and must be aligned for {}", to_string(dtype));
  }
  Tensor tensor = detail::Access::layout(dtype, shape);
  tensor.buffer_ = detail::Buffer(memory, std::move(keeper));
  return tensor;
}

Tensor Tensor::zeros(DType dtype, const Shape& shape) {
  Tensor tensor = uninitialized(dtype, shape);
  std::memset(tensor.buffer_.data(), 0, tensor.byte_size());
  return tensor;
}

Tensor Tensor::full(DType dtype, const Shape& shape, double value) {
  Tensor tensor = uninitialized(dtype, shape);
  dispatch(dtype, [&]<class T>(T) { std::fill_n(tensor.mutable_data<T>(), tensor.size_, convert<T>(value)); });
  return tensor;
}

void* Tensor::mutable_bytes() {
  if (buffer_.owners() > 1) {
    detail::Buffer own(byte_size());
    std::memcpy(own.data(), buffer_.data(), byte_size());
    buffer_ = std::move(own);
  }
  return buffer_.data();
}

Tensor Tensor::reshaped(const Shape& shape) const {
  if (shape.size() != size_)
    fail(Error::Kind::kMisuse, "{} cannot be reshaped to {}", describe(*this), to_string(shape));
  Tensor view = *this;
  view.shape_ = shape;
  return view;
}

Tensor Tensor::cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result = uninitialized(dtype, shape_);
  void* const to = result.buffer_.data();
  const void* const from = bytes();
  const int64_t count = size_;
  dispatch(dtype_, [&]<class From>(From) {
    dispatch(dtype, [&]<class To>(To) {
      for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = convert<To>(static_cast<const From*>(from)[i]);
    });
  });
  return result;
}

bool operator==(const Tensor& a, const Tensor& b) {
  return a.dtype_ == b.dtype_ && a.shape_ == b.shape_ &&
         (a.size_ == 0 || a.bytes() == b.bytes() || std::memcmp(a.bytes(), b.bytes(), a.byte_size()) == 0);
}

void Tensor::check_count(const Shape& shape, size_t count) {
  if (static_cast<size_t>(shape.size()) != count) {
    fail(Error::Kind::kMisuse, "the shape {} has {} elements, not {}", to_string(shape), shape.size(), count);
  }
}

void Tensor::wrong_type(DType wanted) const {
  fail(Error::Kind::kMisuse, "the tensor is {}, not {}", describe(*this), to_string(wanted));
}

std::string to_string(const Tensor& tensor) {
  constexpr int64_t kShown = 8;
  std::string text = describe(tensor) + " {";
  for (int64_t i = 0; i < std::min(tensor.size(), kShown); ++i) {
    if (i > 0) text += ", ";
    text += dispatch(tensor.dtype(), [&]<class T>(T) { return fmt::format("{}", tensor.data<T>()[i]); });
  }
  return text + (tensor.size() > kShown ? ", ...}" : "}");
}

}  // namespace backflow
