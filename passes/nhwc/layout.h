// Values of [batch, channels, ...], and the same with their channels last.
#pragma once

#include <cstdint>

#include "passes/rewriter.h"

namespace backflow {

/// Where an axis goes when the channels move to the end.
inline int moved_axis(int axis, int rank) { return axis == 0 ? 0 : axis == 1 ? rank - 1 : axis - 1; }
Shape moved_shape(const Shape& shape);
/// `shape` with leading axes of one element.
Shape with_rank(Shape shape, int rank);

/// As Rewriter::reshaped(), but from the source of a Reshape, so that equal values come out as one.
Value reshaped_anew(Rewriter& edit, Value x, const Shape& shape);
/// Whether `term` broadcasts to `shape` as one number for each place on the last axis.
bool is_row_of(const Shape& term, const Shape& shape);

/// The axes that a static Transpose or ChannelsFirst takes, in order. None for a value that is made otherwise.
Shape permutation_of(Rewriter& edit, Value value);
/// A Transpose, or x itself.
Value permuted(Value x, const Shape& axes);

/// x with its channels last. This undoes what moved them to the front, where it can.
Value channels_last(Rewriter& edit, Value x);
/// The same for an operand that broadcasts to a result of this rank. It loses its leading axes of one element.
Value operand_channels_last(Rewriter& edit, Value x, int rank);

}  // namespace backflow
