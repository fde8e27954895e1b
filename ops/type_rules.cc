#include "ops/type_rules.h"

namespace backflow {

int checked_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for a tensor of rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

AxisSet checked_axes(const Tensor& axes, int rank) {
  AxisSet set;
  for (const int64_t given : small_integers(axes)) {
    const int axis = checked_axis(given, rank);
    if (set[axis]) fail("axis {} is given twice", axis);
    set[axis] = true;
  }
  return set;
}

Shape sub_shape(const Shape& shape, int first, int last) {
  return Shape(std::span(shape.begin() + first, shape.begin() + last));
}

Shape operator+(Shape a, const Shape& b) {
  for (const int64_t dim : b) a.push_back(dim);
  return a;
}

Shape unknown_shape(int64_t rank) {
  Shape shape;
  for (int64_t axis = 0; axis < rank; ++axis) shape.push_back(kUnknownDim);
  return shape;
}

Shape small_integers(const Tensor& values) { return Shape(values.cast(DType::kInt64).values<int64_t>()); }

bool shapes_agree(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), dims_agree);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.rank() >= b.rank() ? a : b;
  const Shape& shorter = a.rank() >= b.rank() ? b : a;
  for (int axis = 0; axis < shorter.rank(); ++axis) {
    int64_t& dim = result[axis + result.rank() - shorter.rank()];
    const int64_t other = shorter[axis];
    if (other == 1) continue;
    if (dim != 1 && !dims_agree(dim, other)) fail("the shapes {} and {} do not broadcast", to_string(a), to_string(b));
    if (dim == 1 || dim == kUnknownDim) dim = other;
  }
  return result;
}

void require_float(const Inference& node, size_t input) {
  if (!is_float(node.dtype(input))) fail("it takes float32 or float64, not {}", to_string(node.input(input)));
}

void require_integer(const Inference& node, size_t input, std::string_view role) {
  if (is_float(node.dtype(input)) || node.dtype(input) == DType::kBool) {
    fail("the {} must be integers, not {}", role, to_string(node.input(input)));
  }
}

void require_same_dtype(const Inference& node, size_t count) {
  for (size_t i = 1; i < count; ++i) {
    if (node.dtype(i) != node.dtype(0)) {
      fail("the element types {} and {} differ; Cast one of them", to_string(node.dtype(0)), to_string(node.dtype(i)));
    }
  }
}

std::optional<int64_t> list_length(const Inference& node, size_t input, std::string_view role) {
  require_integer(node, input, role);
  if (node.rank(input) > 1) fail("the {} must be a vector, not {}", role, to_string(node.input(input)));
  if (!node.input(input).is_static()) return {};
  return node.shape(input).size();
}

std::optional<Shape> shape_operand(const Inference& node, size_t input) {
  const std::optional<int64_t> rank = list_length(node, input, "dimensions");
  if (const Tensor* dims = node.value(input)) {
    const Shape shape = small_integers(*dims);
    for (const int64_t dim : shape) {
      if (dim < 0) fail("the shape has the negative dimension {}", dim);  // It would pass for an unknown one.
    }
    shape.size();  // Refuses one that overflows.
    return shape;
  }
  return rank ? std::optional(unknown_shape(*rank)) : std::nullopt;
}

const Tensor* single_value(const Inference& node, size_t input, std::string_view role) {
  const Tensor* value = node.value(input);
  if (value != nullptr && value->size() != 1) fail("{} must be one number, not {}", role, describe(*value));
  return value;
}

void infer_same(Inference& node) { node.set(node.dtype(0), node.shape(0)); }

void infer_same_float(Inference& node) {
  require_float(node, 0);
  infer_same(node);
}

void infer_broadcast(Inference& node) {
  require_same_dtype(node, 2);
  node.set(node.dtype(0), broadcast_shapes(node.shape(0), node.shape(1)));
}

}  // namespace backflow
