// The fast kernels of reductions. Each reduces input 0 to the shape `kept`, which broadcasts to that input's.
#pragma once

#include "graph/primitive.h"

namespace backflow {

enum class Reduction : uint8_t { kSum, kMean, kProduct, kMax, kMin, kEuclideanNorm };

Kernel reduction_kernel(const Inference& node, Reduction reduction, const Shape& kept);

/// The sum or mean of the products of inputs 0 and 1, which are floats of one shape and not empty.
Kernel product_sum_kernel(const Inference& node, bool mean, const Shape& kept);

Kernel arg_max_kernel(const Inference& node);

/// What a reduction along `axes`, or along all, leaves of a shape.
Shape reduced_shape(const Shape& shape, const Tensor* axes, bool keep_dims);

}  // namespace backflow
