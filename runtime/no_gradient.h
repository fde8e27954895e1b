// The zeros that users get in the place of an absent gradient.
#pragma once

#include <backflow/tensor.h>

namespace backflow {

/// They lie on shared memory that nothing writes, so they cost nothing to make, and can be told from computed zeros.
Tensor no_gradient(DType dtype, const Shape& shape);

bool is_no_gradient(const Tensor& tensor);

}  // namespace backflow
