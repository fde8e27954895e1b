#include "train/batches.h"

#include <cstring>
#include <numeric>
#include <random>

#include "runtime/fail.h"

namespace backflow {

int64_t count_rows(const TensorMap& data) {
  if (data.empty()) fail("there is no data");
  const auto& [first_name, first] = *data.begin();
  for (const auto& [name, tensor] : data) {
    if (tensor.rank() == 0 || tensor.shape()[0] == 0) {
      fail("the data {} is {}, which has no rows", quote(name), describe(tensor));
    }
    if (tensor.shape()[0] != first.shape()[0]) {
      fail("the data {} has {} rows, but {} has {}", quote(name), tensor.shape()[0], quote(first_name),
           first.shape()[0]);
    }
  }
  return first.shape()[0];
}

std::vector<int64_t> rows_in_order(int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<int64_t> shuffled_rows(int64_t count, uint64_t seed, int64_t epoch) {
  std::seed_seq seeds{seed, seed >> 32, static_cast<uint64_t>(epoch)};
  std::mt19937_64 random(seeds);
  std::vector<int64_t> rows = rows_in_order(count);
  // std::shuffle differs between standard libraries.
  for (int64_t left = count; left > 1; --left) std::swap(rows[left - 1], rows[random() % left]);
  return rows;
}

Tensor take_rows(const Tensor& tensor, std::span<const int64_t> rows) {
  Shape shape = tensor.shape();
  const size_t row_bytes = tensor.byte_size() / shape[0];
  shape[0] = std::ssize(rows);
  Tensor batch = Tensor::uninitialized(tensor.dtype(), shape);
  char* to = static_cast<char*>(batch.mutable_bytes());
  for (const int64_t row : rows) {
    std::memcpy(to, static_cast<const char*>(tensor.bytes()) + row * row_bytes, row_bytes);
    to += row_bytes;
  }
  return batch;
}

}  // namespace backflow
