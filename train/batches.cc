#include "train/batches.h"

#include <backflow/model.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ops/type_rules.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

Shape shape_with_rows(const Tensor& tensor, size_t rows) {
  Shape shape = tensor.shape();
  shape[0] = static_cast<int64_t>(rows);
  return shape;
}

void copy_rows(const Tensor& tensor, std::span<const int64_t> rows, void* memory) {
  const size_t row_bytes = tensor.byte_size() / tensor.shape()[0];
  char* to = static_cast<char*>(memory);
  for (const int64_t row : rows) {
    to = std::copy_n(static_cast<const char*>(tensor.bytes()) + row * row_bytes, row_bytes, to);
  }
}

}  // namespace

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

int64_t rows_at_once(const TrainOptions& options) {
  return options.micro_batch > 0 ? std::min(options.micro_batch, options.batch) : options.batch;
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

RowSplit split_rows(int64_t rows, double holdout, uint64_t seed) {
  if (rows < 2 || !(holdout > 0 && holdout < 1)) fail("cannot hold out a share of {} of {} rows", holdout, rows);
  const int64_t held = std::clamp<int64_t>(std::llround(holdout * static_cast<double>(rows)), 1, rows - 1);
  // Training counts its epochs from 1, so this order is none of theirs.
  const std::vector<int64_t> order = shuffled_rows(rows, seed, 0);
  RowSplit split{.train = {order.begin() + held, order.end()}, .test = {order.begin(), order.begin() + held}};
  std::ranges::sort(split.train);
  std::ranges::sort(split.test);
  return split;
}

Tensor take_rows(const Tensor& tensor, std::span<const int64_t> rows) {
  Tensor batch = Tensor::uninitialized(tensor.dtype(), shape_with_rows(tensor, rows.size()));
  copy_rows(tensor, rows, batch.mutable_bytes());
  return batch;
}

Tensor take_row(const Tensor& tensor, int64_t row) {
  Tensor one = Tensor::uninitialized(tensor.dtype(), sub_shape(tensor.shape(), 1, tensor.rank()));
  copy_rows(tensor, {&row, 1}, one.mutable_bytes());
  return one;
}

Batches::Batches(const TensorMap& data, const TrainOptions& options)
    : rows_(count_rows(data)), size_(std::min(options.batch, rows_)), seed_(options.seed) {
  if (options.batch < 1) fail("a batch needs at least one row, not {}", options.batch);
  in_epoch_ = (rows_ + size_ - 1) / size_;
  if (options.epochs < 1 || __builtin_mul_overflow(options.epochs, in_epoch_, &in_run_)) {
    fail("cannot train for {} epochs", options.epochs);
  }
}

std::span<const int64_t> Batches::of_step(int64_t step) {
  const int64_t epoch = step / in_epoch_ + 1;
  if (std::exchange(epoch_, epoch) != epoch) order_ = shuffled_rows(rows_, seed_, epoch);
  const int64_t first = step % in_epoch_ * size_;
  return std::span(order_).subspan(first, std::min(size_, rows_ - first));
}

void Batches::count_steps(int64_t done, Progress& progress) const {
  progress.step = done;
  progress.epoch = (done + in_epoch_ - 1) / in_epoch_;
  progress.rows = done / in_epoch_ * rows_ + done % in_epoch_ * size_;
  progress.ends_epoch = done % in_epoch_ == 0;
}

void* FedBlob::renew(DType dtype, const Shape& shape) {
  // Lets go of the memory without unsetting the blob, which would make programs look up their names again.
  WorkspaceBinding::store(workspace_, entry_, Tensor());
  if (memory_.dtype() != dtype || memory_.shape() != shape) memory_ = Tensor::uninitialized(dtype, shape);
  void* const bytes = memory_.mutable_bytes();
  entry_ = memory_;
  return bytes;
}

Feeder::Feeder(Workspace& workspace, const TensorMap& data) : data_(data) {
  for (const auto& [name, tensor] : data) blobs_.emplace_back(workspace, name);
}

void Feeder::feed(std::span<const int64_t> rows, bool as_examples) {
  auto blob = blobs_.begin();
  for (const auto& [name, tensor] : data_) {
    const Shape shape =
        as_examples ? Shape{std::ssize(rows)} + shape_with_rows(tensor, 1) : shape_with_rows(tensor, rows.size());
    copy_rows(tensor, rows, (blob++)->renew(tensor.dtype(), shape));
  }
}

}  // namespace backflow
