// Reading and updating chosen rows of a [rows, width] table. The caller has checked the indices and the lengths.
#pragma once

#include <cstdint>
#include <span>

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
void sum_bags(int64_t width, const float* table, Indices indices, Indices lengths, float* y);

/// The sum of one or more rows. Its error does not grow with their number.
void add_up_rows(int64_t width, std::span<const float* const> rows, float* total);

/// table[indices[i]] += scale * rows[i]. The rows of a repeated index are summed first, so the table is rounded once.
void scatter_add_rows(int64_t width, float scale, const float* rows, Indices indices, float* table);

/// table[i] += scale * rows[b] for each index i of bag b: the gradient of sum_bags(), never expanded.
void scatter_add_bags(int64_t width, float scale, const float* rows, Indices indices, Indices lengths, float* table);

}  // namespace backflow::kernels
