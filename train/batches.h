// Cutting data into batches along its first axis.
#pragma once

#include <backflow/workspace.h>

#include <span>
#include <vector>

namespace backflow {

/// Throws unless there is a tensor, and all have the same number of rows, at least one.
int64_t count_rows(const TensorMap& data);

/// The numbers below `count`, rising.
std::vector<int64_t> rows_in_order(int64_t count);

/// The same, in an order that depends on the seed and the epoch alone, on every platform.
std::vector<int64_t> shuffled_rows(int64_t count, uint64_t seed, int64_t epoch);

Tensor take_rows(const Tensor& tensor, std::span<const int64_t> rows);

}  // namespace backflow
