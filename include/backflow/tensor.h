#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <backflow/error.h>

namespace backflow {

enum class DType : uint8_t {
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kBool,
};

/// The size of one element in bytes.
constexpr size_t size_of(DType dtype) {
  constexpr std::array<uint8_t, 11> kSizes{4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1};
  return kSizes[static_cast<size_t>(dtype)];
}
constexpr bool is_float(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kFloat64; }
/// "float32", "int64", "bool" and so on.
std::string_view to_string(DType dtype);

template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "a tensor holds floats, integers or bools");
  constexpr int kLogSize = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  } else {
    return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::kInt8 : DType::kUint8) + kLogSize);
  }
}

/// The dimensions of a tensor, outermost first. A scalar has none.
class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}
  explicit Shape(std::span<const int64_t> dims) {
    for (const int64_t dim : dims) push_back(dim);
  }

  int rank() const { return rank_; }
  /// The number of elements. Throws if a dimension is negative or the product overflows.
  int64_t size() const;
  int64_t operator[](int axis) const { return dims_[axis]; }
  int64_t& operator[](int axis) { return dims_[axis]; }
  const int64_t* begin() const { return dims_.data(); }
  const int64_t* end() const { return dims_.data() + rank_; }
  void push_back(int64_t dim) {
    if (rank_ == kMaxRank) too_many_dimensions();
    dims_[rank_++] = dim;
  }

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.rank_ != b.rank_) return false;
    for (int axis = 0; axis < a.rank_; ++axis) {
      if (a[axis] != b[axis]) return false;
    }
    return true;
  }

 private:
  [[noreturn]] static void too_many_dimensions();

  std::array<int64_t, kMaxRank> dims_{};
  int rank_ = 0;
};

}  // namespace backflow

/// A shape's size() is not the number of its dimensions, so algorithms on ranges must count those themselves.
template <>
inline constexpr bool std::ranges::disable_sized_range<backflow::Shape> = true;

namespace backflow {

/// "[2, 3]"
std::string to_string(const Shape& shape);

namespace detail {

struct Access;

/// A counted reference to memory, which follows its header unless it is borrowed. Not part of the interface.
class Buffer {
 public:
  struct alignas(64) Header {
    std::atomic<int64_t> owners;
    void* data;
    int size_class;
    void (*destroy)(void* data);
    Header* next;
  };

  Buffer() = default;
  /// `destroy`, if given, is called on the memory when its last owner lets go.
  explicit Buffer(size_t bytes, void (*destroy)(void*) = nullptr);
  Buffer(const void* borrowed, std::shared_ptr<const void> keeper);
  Buffer(const Buffer& other) noexcept : header_(other.header_) {
    if (header_ != nullptr) header_->owners.fetch_add(1, std::memory_order_relaxed);
  }
  Buffer(Buffer&& other) noexcept : header_(std::exchange(other.header_, nullptr)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(header_, other.header_);
    return *this;
  }
  ~Buffer() {
    if (header_ != nullptr) release(header_);
  }

  void* data() const { return header_ == nullptr ? nullptr : header_->data; }
  /// The lender of borrowed memory counts as two, so that nobody takes it for their own.
  int64_t owners() const {
    if (header_ == nullptr) return 0;
    return header_->owners.load(std::memory_order_acquire) + (header_->data == header_ + 1 ? 0 : 2);
  }

 private:
  friend struct Access;

  static void release(Header* header) noexcept;

  Header* header_ = nullptr;
};

}  // namespace detail

/// A dense row-major array with value semantics: copies share their memory until one of them is written.
class Tensor {
 public:
  /// An empty float32 vector.
  Tensor() = default;

  static Tensor uninitialized(DType dtype, const Shape& shape);
  static Tensor zeros(DType dtype, const Shape& shape);
  static Tensor full(DType dtype, const Shape& shape, double value);
  template <class T>
  static Tensor scalar(T value) {
    return from<T>({}, {value});
  }
  /// A copy of `values`, which must hold one for each element.
  template <class T>
  static Tensor from(const Shape& shape, const std::vector<T>& values) {
    check_count(shape, values.size());
    Tensor tensor = uninitialized(dtype_of<T>(), shape);
    std::copy(values.begin(), values.end(), tensor.mutable_data<T>());
    return tensor;
  }

  /// A tensor on the caller's memory, without a copy. Backflow never writes there: a write goes to a copy. The memory
  /// must outlive the tensor and all that share it, which hold on to `keeper` for that purpose.
  static Tensor wrap(DType dtype, const Shape& shape, const void* memory, std::shared_ptr<const void> keeper = {});
  template <class T>
  static Tensor wrap(const Shape& shape, const T* memory, std::shared_ptr<const void> keeper = {}) {
    return wrap(dtype_of<T>(), shape, memory, std::move(keeper));
  }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return shape_.rank(); }
  int64_t size() const { return size_; }
  size_t byte_size() const { return static_cast<size_t>(size_) * size_of(dtype_); }

  /// Typed access throws unless T is the element type. The mutable forms first make the memory this tensor's own.
  template <class T>
  const T* data() const {
    if (dtype_ != dtype_of<T>()) wrong_type(dtype_of<T>());
    return static_cast<const T*>(bytes());
  }
  template <class T>
  T* mutable_data() {
    if (dtype_ != dtype_of<T>()) wrong_type(dtype_of<T>());
    return static_cast<T*>(mutable_bytes());
  }
  template <class T>
  std::span<const T> values() const {
    return {data<T>(), static_cast<size_t>(size_)};
  }
  const void* bytes() const { return buffer_.data(); }
  void* mutable_bytes();

  /// The only element, converted to T.
  template <class T>
  T item() const {
    check_count(shape_, 1);
    return dtype_ == dtype_of<T>() ? *data<T>() : *cast(dtype_of<T>()).template data<T>();
  }
  /// All elements, converted to T.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor converted = cast(dtype_of<T>());
    return {converted.data<T>(), converted.data<T>() + size_};
  }

  /// The same elements under another shape, without a copy.
  Tensor reshaped(const Shape& shape) const;
  /// Floats become integers by truncation, saturating at the type's limits; NaN becomes 0.
  Tensor cast(DType dtype) const;

  /// True for the same type, shape and bits.
  friend bool operator==(const Tensor& a, const Tensor& b);

 private:
  friend struct detail::Access;

  static void check_count(const Shape& shape, size_t count);
  [[noreturn]] void wrong_type(DType wanted) const;

  detail::Buffer buffer_;
  int64_t size_ = 0;
  Shape shape_{0};
  DType dtype_ = DType::kFloat32;
};

/// The type and the first elements: "float32[2] {1, 2.5}".
std::string to_string(const Tensor& tensor);

/// Tensors by name, as weight files hold them.
using TensorMap = std::map<std::string, Tensor, std::less<>>;

}  // namespace backflow
