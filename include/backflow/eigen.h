// Tensors as Eigen's matrices, without a copy. This header needs Eigen, so backflow.h leaves it out.
#pragma once

#include <Eigen/Core>
#include <string>

#include <backflow/tensor.h>

namespace backflow {

template <class T>
using RowMajorMatrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// A view of a matrix, or of a vector as one column, whose element type must be T. It holds while the tensor does.
template <class T>
Eigen::Map<const RowMajorMatrix<T>> as_matrix(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  if (shape.rank() != 1 && shape.rank() != 2) {
    throw Error("a matrix has one or two dimensions, but the tensor has the shape " + to_string(shape));
  }
  return {tensor.data<T>(), shape[0], shape.rank() == 2 ? shape[1] : 1};
}
template <class T>
void as_matrix(const Tensor&& temporary) = delete;

/// A view to write through. The tensor first makes its memory its own; copy it only after the writes.
template <class T>
Eigen::Map<RowMajorMatrix<T>> as_mutable_matrix(Tensor& tensor) {
  const auto view = as_matrix<T>(tensor);
  return {tensor.mutable_data<T>(), view.rows(), view.cols()};
}

}  // namespace backflow
