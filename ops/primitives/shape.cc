// Constants, measurements, and the same elements in another arrangement.
#include <cmath>

#include "kernels/elementwise.h"
#include "kernels/transpose.h"
#include "ops/float_kernels.h"
#include "ops/native/moves.h"
#include "ops/native/sum_type.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/settings.h"
#include "ops/type_rules.h"
#include "runtime/dispatch.h"

namespace backflow {
namespace {

Tensor dims_of(const Shape& shape) {
  Result<int64_t> dims({shape.rank()});
  for (int axis = 0; axis < shape.rank(); ++axis) dims[axis] = shape[axis];
  return dims;
}

void reshape_back(Backward& back) { back.give(0, reshape(back.grad(), shape_of(back.input(0)))); }

void infer_reshape(Inference& node) {
  const std::optional<int64_t> rank = list_length(node, 1, "dimensions");
  const Tensor* dims = node.value(1);
  if (dims == nullptr) {
    if (rank) node.set(node.dtype(0), unknown_shape(*rank));
    return;
  }
  const Shape asked = small_integers(*dims);
  const auto refuse = [&] { fail("{} cannot be reshaped to {}", to_string(node.input(0)), to_string(asked)); };
  Shape shape = asked;
  int free_axis = -1;
  const int64_t total = product(node.shape(0), 0, node.rank(0));
  const auto [copy_zeros, unless_empty] = ReshapeSettings::of(node.args);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (asked[axis] == 0 && unless_empty && (total == 0 || total == kUnknownDim)) {
      shape[axis] = total;
    } else if (asked[axis] == 0 && copy_zeros) {
      if (axis >= node.rank(0)) refuse();
      shape[axis] = node.shape(0)[axis];
    } else if (asked[axis] < 0) {
      if (asked[axis] != -1 || free_axis >= 0) refuse();
      free_axis = axis;
      shape[axis] = 1;
    }
  }
  const int64_t given = product(shape, 0, shape.rank());
  const bool known = total != kUnknownDim && given != kUnknownDim;
  if (free_axis >= 0) shape[free_axis] = !known ? kUnknownDim : given == 0 ? 0 : total / given;
  if (known && shape.size() != total) refuse();
  node.set(node.dtype(0), shape);
}

void infer_flatten(Inference& node) {
  const auto [given, strict] = FlattenSettings::of(node.args);
  const bool at_end = given == node.rank(0) && !strict;
  const int axis = at_end ? node.rank(0) : checked_axis(given, node.rank(0));
  node.set(node.dtype(0), {product(node.shape(0), 0, axis), product(node.shape(0), axis, node.rank(0))});
}

void infer_squeeze(Inference& node) {
  AxisSet dropped;
  if (node.input_count() == 1) {
    if (!node.input(0).is_static()) return;
    for (int axis = 0; axis < node.rank(0); ++axis) dropped[axis] = node.shape(0)[axis] == 1;
  } else if (const auto count = list_length(node, 1, "axes"); const Tensor* axes = node.value(1)) {
    dropped = checked_axes(*axes, node.rank(0));
  } else {
    if (count) node.set(node.dtype(0), unknown_shape(node.rank(0) - *count));
    return;
  }
  Shape shape;
  for (int axis = 0; axis < node.rank(0); ++axis) {
    const int64_t dim = node.shape(0)[axis];
    if (dropped[axis] && !dims_agree(dim, 1)) fail("axis {} has {} elements, so it cannot be dropped", axis, dim);
    if (!dropped[axis]) shape.push_back(dim);
  }
  node.set(node.dtype(0), shape);
}

void infer_unsqueeze(Inference& node) {
  const std::optional<int64_t> count = list_length(node, 1, "axes");
  if (!count) return;
  Shape shape = unknown_shape(node.rank(0) + *count);
  if (const Tensor* axes = node.value(1)) {
    const AxisSet added = checked_axes(*axes, shape.rank());
    for (int axis = 0, from = 0; axis < shape.rank(); ++axis) shape[axis] = added[axis] ? 1 : node.shape(0)[from++];
  }
  node.set(node.dtype(0), shape);
}

Shape permutation(Args args, int rank) {
  Shape order(args.integers("axes"));
  if (order.rank() == 0) {
    for (int axis = rank - 1; axis >= 0; --axis) order.push_back(axis);
  }
  AxisSet seen;
  for (int i = 0; i < order.rank(); ++i) seen[order[i] = checked_axis(order[i], rank)] = true;
  if (order.rank() != rank || static_cast<int>(seen.count()) != rank) {
    fail("the axes {} are no permutation for a tensor of rank {}", to_string(order), rank);
  }
  return order;
}

Strided transposed(const Shape& shape, Args args) {
  const Strided source(shape);
  const Shape order = permutation(args, shape.rank());
  Strided part(shape);
  for (int axis = 0; axis < order.rank(); ++axis) {
    part.shape[axis] = shape[order[axis]];
    part.strides[axis] = source.strides[order[axis]];
  }
  return part;
}

void transpose_elements(Evaluation& node) {
  node.set(read_strided(node.input(0), transposed(node.input(0).shape(), node.args)));
}

// The tuned kernel swaps two runs of axes at the end. Other orders keep the last axis, and are copied in rows, or are
// rare.
Kernel prepare_transpose(const Inference& node) {
  const Shape& shape = node.shape(0);
  const int rank = shape.rank();
  const Shape order = permutation(node.args, rank);
  int first = 0;
  while (first < rank && order[first] == first) ++first;
  bool is_tuned = is_float(node.dtype(0)) && first < rank;
  const auto middle = is_tuned ? static_cast<int>(order[first]) : 0;
  for (int axis = first; is_tuned && axis < rank; ++axis)
    is_tuned = order[axis] == first + (axis - first + middle - first) % (rank - first);
  if (!is_tuned) return native::read_kernel(node.dtype(0), transposed(shape, node.args));
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [batch = product(shape, 0, first), rows = product(shape, first, middle),
            columns = product(shape, middle, rank)](const Operands& at) {
      kernels::transpose(batch, rows, columns, at.in<T>(0), at.out<T>());
    };
  });
}

void transpose_back(Backward& back) {
  const Shape order = permutation(back.args, static_cast<int>(back.args.integers("axes").size()));
  std::vector<int64_t> inverse(order.rank());
  for (int axis = 0; axis < order.rank(); ++axis) inverse[order[axis]] = axis;
  back.give(0, emit(kTranspose, {back.grad()}, {{"axes", inverse}}));
}

void infer_range(Inference& node) {
  require_same_dtype(node, 3);
  int64_t count = kUnknownDim;
  if (single_value(node, 0, "the start") != nullptr && single_value(node, 1, "the end") != nullptr &&
      single_value(node, 2, "the step") != nullptr) {
    const auto number = [&](size_t i) -> long double {
      return is_float(node.dtype(i)) ? static_cast<long double>(node.value(i)->item<double>())
                                     : node.value(i)->item<int64_t>();
    };
    const double steps = std::ceil(static_cast<double>((number(1) - number(0)) / number(2)));
    if (number(2) == 0 || !(steps < 0x1p62)) fail("the range has no end");
    count = static_cast<int64_t>(std::max(steps, 0.0));
  }
  node.set(node.dtype(0), {count});
}

void range_elements(Evaluation& node) {
  dispatch_wide(node.dtype(), [&]<class T>(T) {
    const T start = node.input(0).item<T>();
    const T step = node.input(2).item<T>();
    Result<T> result(node.shape());
    for (int64_t i = 0; i < result.size(); ++i) result[i] = kWrappingAdd(start, kWrappingMul(static_cast<T>(i), step));
    node.set(result);
  });
}

Kernel prepare_range(const Inference& node) {
  return dispatch(node.dtype(0), [count = node.output().shape.size()]<class Element>(Element) -> Kernel {
    using T = native::SumType<Element>;
    return [count](const Operands& at) {
      using Wide = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
      const auto start = static_cast<Wide>(*at.in<T>(0)), step = static_cast<Wide>(*at.in<T>(2));
      T* const result = at.out<T>();
      for (int64_t i = 0; i < count; ++i) result[i] = static_cast<T>(start + static_cast<Wide>(i) * step);
    };
  });
}

void range_gradient(Backward& back) {
  const Value g = back.grad();
  const auto give_total = [&](size_t i, Value terms) {
    back.give(i, reshape(emit(kReduceSum, {terms}), shape_of(back.input(i))));
  };
  if (back.wants(0)) give_total(0, g);
  if (back.wants(2)) {
    const Value count = shape_of(back.output());
    give_total(2, g * cast_like(emit(kRange, {scalar_like(count, 0), count, scalar_like(count, 1)}), g));
  }
}

}  // namespace

constinit const Primitive kConstant{
    .name = "Constant",
    .doc = "The tensor `value`.",
    .inputs = 0,
    .arguments = "value",
    .infer = [](Inference& node) { node.set(Type::constant(node.args.tensor("value"))); },
    .reference = [](Evaluation& node) { node.set(node.args.tensor("value")); },
};

constinit const Primitive kScalarLike{
    .name = "ScalarLike",
    .doc = "The scalar `value`, in the element type of the input.",
    .arguments = "value",
    .traits = kMeasures,
    .infer =
        [](Inference& node) { node.set(Type::constant(Tensor::full(node.dtype(0), {}, node.args.real("value")))); },
    .reference = [](Evaluation& node) { node.set(Tensor::scalar(node.args.real("value"))); },
};

constinit const Primitive kShape{
    .name = "Shape",
    .doc = "The dimensions of the input, as an int64 vector.",
    .traits = kMeasures,
    .infer =
        [](Inference& node) {
          node.set(node.input(0).is_static() ? Type::constant(dims_of(node.shape(0)))
                                             : Type::tensor(DType::kInt64, {node.rank(0)}));
        },
    .reference = [](Evaluation& node) { node.set(dims_of(node.input(0).shape())); },
    .onnx = "Shape",
};

constinit const Primitive kReshape{
    .name = "Reshape",
    .doc =
        "(x, shape). One dimension may be -1. With `copy_zeros`, a 0 stands for x's dimension at that place "
        "(with `unless_empty` too, only if x has elements).",
    .inputs = 2,
    .arguments = "copy_zeros unless_empty",
    .traits = kView | kIsLinear,
    .shape_input = 1,
    .infer = infer_reshape,
    .reference = pass_on,
    .differentiable = 1,
    .gradient = reshape_back,
};

constinit const Primitive kFlatten{
    .name = "Flatten",
    .doc = "A matrix: the axes before `axis` by the others. With `strict`, there must be others.",
    .arguments = "axis strict",
    .traits = kView | kIsLinear,
    .infer = infer_flatten,
    .reference = pass_on,
    .gradient = reshape_back,
};

constinit const Primitive kSqueeze{
    .name = "Squeeze",
    .doc = "(x, [axes]): drops axes of one element; all of them if none is given.",
    .inputs = {1, 2},
    .traits = kView | kIsLinear,
    .infer = infer_squeeze,
    .reference = pass_on,
    .differentiable = 1,
    .gradient = reshape_back,
};

constinit const Primitive kUnsqueeze{
    .name = "Unsqueeze",
    .doc = "(x, axes): adds axes of one element, at these places of the result.",
    .inputs = 2,
    .traits = kView | kIsLinear,
    .infer = infer_unsqueeze,
    .reference = pass_on,
    .differentiable = 1,
    .gradient = reshape_back,
};

constinit const Primitive kBroadcast{
    .name = "Broadcast",
    .doc = "(x, shape): x as it would be after adding zeros of that shape.",
    .inputs = 2,
    .traits = kKeepsOrder | kIsLinear,
    .shape_input = 1,
    .infer =
        [](Inference& node) {
          if (const auto shape = shape_operand(node, 1))
            node.set(node.dtype(0), broadcast_shapes(node.shape(0), *shape));
        },
    .reference = [](Evaluation& node) { node.set(broadcast_to(node.input(0), node.shape())); },
    .prepare =
        [](const Inference& node) {
          return native::read_kernel(node.dtype(0), Strided::broadcast(node.shape(0), node.output().shape));
        },
    .vector = kernels::copy_function,
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, sum_to(back.grad(), shape_of(back.input(0)))); },
};

constinit const Primitive kTranspose{
    .name = "Transpose",
    .doc = "Puts the axes in the order `axes`, or else reverses them.",
    .arguments = "axes",
    .traits = kPicks | kIsLinear | kRearranges,
    .infer =
        [](Inference& node) {
          Shape shape;
          for (const int64_t axis : permutation(node.args, node.rank(0))) shape.push_back(node.shape(0)[axis]);
          node.set(node.dtype(0), shape);
        },
    .reference = transpose_elements,
    .prepare = prepare_transpose,
    .gradient = transpose_back,
};

constinit const Primitive kRange{
    .name = "Range",
    .doc = "(start, stop, step): start, start + step and so on, up to but without stop.",
    .inputs = 3,
    .infer = infer_range,
    .reference = range_elements,
    .prepare = prepare_range,
    .gradient = range_gradient,
};

PrimitiveTable shape_primitives() {
  static constexpr std::array kTable{&kConstant, &kScalarLike, &kShape,     &kReshape,   &kFlatten,
                                     &kSqueeze,  &kUnsqueeze,  &kBroadcast, &kTranspose, &kRange};
  return kTable;
}

}  // namespace backflow
