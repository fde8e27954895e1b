// Reductions over bags: runs of rows, whose sizes a vector of lengths gives.
#pragma once

#include "kernels/rows.h"
#include "ops/primitives.h"

namespace backflow {

PrimitiveTable bag_primitives();
extern const Primitive kSumBags, kScatterBags, kMaxBags;

/// Throws unless the lengths share out exactly the indices, and each index is one of `rows` rows.
void check_bags(int64_t rows, kernels::Indices indices, kernels::Indices lengths);

/// The sum of each bag of x's own rows.
Value sum_runs(Value x, Value lengths);
/// A tensor of that shape, which holds row i of `rows` `lengths[i]` times.
Value repeat_rows(Value rows, Value lengths, Value shape);

}  // namespace backflow
