// Reading and updating chosen rows of a [rows, width] table of float or double. The caller has checked the indices
// and the lengths.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

namespace backflow::kernels {

/// A view of 32-bit or 64-bit integers.
class Indices {
 public:
  Indices(const int32_t* data, int64_t size) : narrow_(data), size_(size) {}
  Indices(const int64_t* data, int64_t size) : wide_(data), size_(size) {}

  [[nodiscard]] int64_t size() const { return size_; }
  int64_t operator[](int64_t i) const { return wide_ != nullptr ? wide_[i] : narrow_[i]; }

 private:
  const int32_t* narrow_ = nullptr;
  const int64_t* wide_ = nullptr;
  int64_t size_;
};

/// y[b] = the sum of table[i] over bag b, which is the next lengths[b] of the indices.
template <class T>
void sum_bags(int64_t width, const T* table, Indices indices, Indices lengths, T* y);

/// The sum of one or more rows. Its error does not grow with their number.
template <class T>
void add_up_rows(int64_t width, std::type_identity_t<std::span<const T* const>> rows, T* total);

/// table[indices[i]] += scale * rows[i]. The rows of a repeated index are summed first, so the table is rounded once.
template <class T>
void scatter_add_rows(int64_t width, double scale, const T* rows, Indices indices, T* table);

/// table[i] += scale * rows[b] for each index i of bag b: the gradient of sum_bags(), never expanded.
template <class T>
void scatter_add_bags(int64_t width, double scale, const T* rows, Indices indices, Indices lengths, T* table);

}  // namespace backflow::kernels
