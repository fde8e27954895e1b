// Cutting data into batches along its first axis.
#pragma once

#include <backflow/train.h>

#include <deque>
#include <span>
#include <vector>

#include "runtime/binding.h"

namespace backflow {

/// Throws unless there is a tensor, and all have the same number of rows, at least one.
int64_t count_rows(const TensorMap& data);

/// The batch or, if that is less, the micro-batch.
int64_t rows_at_once(const TrainOptions& options);

/// The numbers below `count`, rising.
std::vector<int64_t> rows_in_order(int64_t count);

/// The same, in an order that depends on the seed and the epoch alone, on every platform.
std::vector<int64_t> shuffled_rows(int64_t count, uint64_t seed, int64_t epoch);

Tensor take_rows(const Tensor& tensor, std::span<const int64_t> rows);
/// Without the first axis.
Tensor take_row(const Tensor& tensor, int64_t row);

/// The rows of each step: a function of the seed and the step's number alone, so that a run can start anywhere.
class Batches {
 public:
  Batches(const TensorMap& data, const TrainOptions& options);

  int64_t in_epoch() const { return in_epoch_; }
  int64_t in_run() const { return in_run_; }
  std::span<const int64_t> of_step(int64_t step);
  void count_steps(int64_t done, Progress& progress) const;

 private:
  int64_t rows_, size_;
  uint64_t seed_;
  int64_t in_epoch_, in_run_ = 0;
  int64_t epoch_ = 0;
  std::vector<int64_t> order_;
};

/// A blob that is written anew for every step, on the same memory and without looking up its name. It is unset at the
/// end, so that nothing mistakes it for an input.
class FedBlob {
 public:
  FedBlob(Workspace& workspace, std::string_view name)
      : workspace_(workspace), entry_(WorkspaceBinding::entry(workspace, name)) {}
  FedBlob(const FedBlob&) = delete;
  FedBlob& operator=(const FedBlob&) = delete;
  ~FedBlob() { WorkspaceBinding::store(workspace_, entry_, Blob()); }

  /// The memory for the next value, to be filled before anything reads the blob.
  void* renew(DType dtype, const Shape& shape);
  template <class T>
  void set(T number) {
    *static_cast<T*>(renew(dtype_of<T>(), {})) = number;
  }

 private:
  Workspace& workspace_;
  Blob& entry_;
  Tensor memory_;
};

/// Puts rows of the data into a workspace.
class Feeder {
 public:
  Feeder(Workspace& workspace, const TensorMap& data);

  /// With `as_examples`, each row is a batch of one: [rows, 1, ...].
  void feed(std::span<const int64_t> rows, bool as_examples = false);

 private:
  const TensorMap& data_;
  std::deque<FedBlob> blobs_;
};

}  // namespace backflow
