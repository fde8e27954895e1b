// What batch, instance, group and layer normalisation are made of.
#pragma once

#include "ops/primitives.h"

namespace backflow {

PrimitiveTable normalization_primitives();
extern const Primitive kStandardize, kStandardizeGradient;
/// One of the reductions.
extern const Primitive kReduceNorm;

struct Standardized {
  Value y;               ///< Shaped like the input.
  Value mean, variance;  ///< Vectors. The variance is the mean square deviation.
  Value factor;          ///< 1 / sqrt(variance + epsilon), even where the variance is out of range.
};

/// Brings each channel (axis 1) to mean 0 and variance 1, over all the other axes.
Standardized standardize_channels(Value x, double epsilon);
/// The same for each row of a matrix. y has a leading axis of one element.
Standardized standardize_rows(Value matrix, double epsilon);

/// 1 / sqrt(variance + epsilon)
Value inverse_deviation(Value variance, double epsilon);
/// How many elements each channel of x has, as a scalar of x's element type.
Value channel_size(Value x);

}  // namespace backflow
