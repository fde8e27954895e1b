// Reductions along axes.
#include <limits>

#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

Shape reduced_shape(const Shape& shape, const Tensor* axes, bool keep_dims) {
  const AxisSet reduced = axes == nullptr ? AxisSet().set() : checked_axes(*axes, shape.rank());
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!reduced[axis] || keep_dims) result.push_back(reduced[axis] ? 1 : shape[axis]);
  }
  return result;
}

void infer_reduction(Inference& node) {
  const bool keep_dims = node.args.flag("keep_dims");
  if (node.input_count() == 1) return node.set(node.dtype(0), reduced_shape(node.shape(0), nullptr, keep_dims));
  const std::optional<int64_t> count = list_length(node, 1, "axes");
  if (const Tensor* axes = node.value(1)) {
    node.set(node.dtype(0), reduced_shape(node.shape(0), axes, keep_dims));
  } else if (keep_dims || count) {
    node.set(node.dtype(0), unknown_shape(node.rank(0) - (keep_dims ? 0 : *count)));
  }
}

// Folds x into a tensor of the shape `kept`, which broadcasts to x's. The result has the wide type.
Tensor fold(const Tensor& x, const Shape& kept, const Tensor& start, const BinaryFunction& function) {
  return dispatch_wide(x.dtype(), [&]<class T>(T) {
    const Elements<T> elements(x);
    Tensor result = broadcast_to(start.cast(dtype_of<T>()), kept);
    T* totals = result.mutable_data<T>();
    int64_t i = 0;
    for_each_offset(Strided::broadcast(kept, x.shape()),
                    [&](int64_t at) { totals[at] = function(totals[at], elements[i++]); });
    return result;
  });
}

Tensor fold(const Evaluation& node, double start, const BinaryFunction& function) {
  const Tensor& x = node.input(0);
  const Shape kept = reduced_shape(x.shape(), node.input_count() > 1 ? &node.input(1) : nullptr, true);
  // Infinities saturate to an integer type's limits; for bool the lowest is false.
  const bool lowest_bool = x.dtype() == DType::kBool && start < 0;
  return fold(x, kept, Tensor::full(x.dtype(), {}, lowest_bool ? 0 : start), function);
}

void mean_elements(Evaluation& node) {
  const Elements<double> sums(fold(node, 0, kWrappingAdd));
  Result<double> means(node.shape());
  const int64_t count = node.input(0).size() / std::max<int64_t>(means.size(), 1);
  const int64_t divisor = count == 0 && node.args.flag("zero_if_empty") ? 1 : count;
  for (int64_t i = 0; i < means.size(); ++i) means[i] = sums[i] / static_cast<double>(divisor);
  node.set(means);
}

// Makes a value of the output's shape broadcast against the input.
Value with_reduced_axes(const Backward& back, Value reduced) {
  if (back.input_count() == 1 || back.args.flag("keep_dims")) return reduced;
  return emit(kUnsqueeze, {reduced, back.input(1)});
}

// The same reduction of another tensor, ready to broadcast.
Value reduce_alike(const Backward& back, const Primitive& reduction, Value x) {
  return back.input_count() == 1 ? emit(reduction, {x}) : emit(reduction, {x, back.input(1)}, {{"keep_dims", 1}});
}

void mean_gradient(Backward& back) {
  const Value shape = shape_of(back.input(0));
  const Value dims = back.input_count() == 1 ? shape : emit(kGather, {shape, back.input(1)}, {{"wrap", 1}});
  const Value share = back.grad() / cast_like(emit(kReduceProd, {dims}), back.grad());
  back.give(0, broadcast(with_reduced_axes(back, share), shape));
}

void extremum_gradient(Backward& back) {
  const Value g = with_reduced_axes(back, back.grad());
  const Value wins = equal(back.input(0), with_reduced_axes(back, back.output()));
  back.give(0, select(wins, g / reduce_alike(back, kReduceSum, cast_like(wins, g)), scalar_like(g, 0)));
}

// The product of the other elements, without dividing by a zero. With the zeros set apart it is the product of the
// other non-zeros, times the product of the other zeros, and the latter stays a function of them for higher orders.
void product_gradient(Backward& back) {
  const Value x = back.input(0);
  const Value zero = scalar_like(x, 0);
  const Value one = scalar_like(x, 1);
  const Value is_zero = equal(x, zero);
  const Value non_zeros = select(is_zero, one, x);
  const Value flags = cast_like(is_zero, x);
  const Value other_zero_count = reduce_alike(back, kReduceSum, flags) - flags;
  // With one other zero, their sum is their product. With two, the product is a function of their power sums.
  const Value zeros = select(is_zero, x, zero);
  const Value sum = reduce_alike(back, kReduceSum, zeros) - zeros;
  const Value squares = reduce_alike(back, kReduceSum, zeros * zeros) - zeros * zeros;
  const Value of_two = select(equal(other_zero_count, scalar_like(x, 2)), (sum * sum - squares) * 0.5, zero);
  const Value of_zeros = select(equal(other_zero_count, zero), one, select(equal(other_zero_count, one), sum, of_two));
  back.give(0,
            with_reduced_axes(back, back.grad()) * (reduce_alike(back, kReduceProd, non_zeros) / non_zeros * of_zeros));
}

void infer_arg_max(Inference& node) {
  const int axis = checked_axis(node.args.integer("axis"), node.rank(0));
  if (node.shape(0)[axis] == 0) fail("axis {} is empty", axis);
  const Tensor axes = Tensor::scalar(axis);
  node.set(DType::kInt64, reduced_shape(node.shape(0), &axes, node.args.flag("keep_dims")));
}

void arg_max_elements(Evaluation& node) {
  const Tensor& x = node.input(0);
  const Around dims(x.shape(), checked_axis(node.args.integer("axis"), x.rank()));
  const BinaryFunction better = node.args.flag("smallest") ? BinaryFunction(kSmaller) : kLarger;
  const bool last = node.args.flag("last");
  Result<int64_t> places(node.shape());
  dispatch_wide(x.dtype(), [&]<class T>(T) {
    const Elements<T> elements(x);
    for (int64_t i = 0; i < places.size(); ++i) {
      const auto at = [&](int64_t k) {
        return elements[(i / dims.inner * dims.length + k) * dims.inner + i % dims.inner];
      };
      int64_t best = last ? dims.length - 1 : 0;
      for (int64_t step = 1; step < dims.length && at(best) == at(best); ++step) {
        const int64_t k = last ? dims.length - 1 - step : step;
        if (better(at(best), at(k)) != at(best)) best = k;
      }
      places[i] = best;
    }
  });
  node.set(places);
}

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

constinit const Primitive kSumTo{
    .name = "SumTo",
    .doc = "(x, shape): undoes a broadcast from that shape, by summing.",
    .inputs = 2,
    .infer =
        [](Inference& node) {
          const std::optional<Shape> shape = shape_operand(node, 1);
          if (!shape) return;
          if (!shapes_agree(broadcast_shapes(*shape, node.shape(0)), node.shape(0))) {
            fail("{} cannot be summed to {}", to_string(node.input(0)), to_string(*shape));
          }
          node.set(node.dtype(0), *shape);
        },
    .reference =
        [](Evaluation& node) {
          const Tensor& x = node.input(0);
          node.set(x.size() == node.shape().size() ? x : fold(x, node.shape(), Tensor::scalar(0), kWrappingAdd));
        },
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, broadcast(back.grad(), shape_of(back.input(0)))); },
};

constinit const Primitive kReduceSum{
    .name = "ReduceSum",
    .doc = "(x, [axes]): sums along the axes, or along all.",
    .inputs = {1, 2},
    .arguments = "keep_dims",
    .infer = infer_reduction,
    .reference = [](Evaluation& node) { node.set(fold(node, 0, kWrappingAdd)); },
    .differentiable = 1,
    .gradient =
        [](Backward& back) { back.give(0, broadcast(with_reduced_axes(back, back.grad()), shape_of(back.input(0)))); },
};

constinit const Primitive kReduceMean{
    .name = "ReduceMean",
    .doc = "(x, [axes]): means along the axes, or along all. That of no elements is NaN, unless `zero_if_empty`.",
    .inputs = {1, 2},
    .arguments = "keep_dims zero_if_empty",
    .infer = infer_reduction,
    .reference = mean_elements,
    .differentiable = 1,
    .gradient = mean_gradient,
};

constinit const Primitive kReduceMax{
    .name = "ReduceMax",
    .doc = "(x, [axes]): maxima along the axes, or along all. Ties share the gradient equally.",
    .inputs = {1, 2},
    .arguments = "keep_dims",
    .infer = infer_reduction,
    .reference = [](Evaluation& node) { node.set(fold(node, -kInfinity, kLarger)); },
    .differentiable = 1,
    .gradient = extremum_gradient,
};

constinit const Primitive kReduceMin{
    .name = "ReduceMin",
    .doc = "(x, [axes]): minima along the axes, or along all. Ties share the gradient equally.",
    .inputs = {1, 2},
    .arguments = "keep_dims",
    .infer = infer_reduction,
    .reference = [](Evaluation& node) { node.set(fold(node, kInfinity, kSmaller)); },
    .differentiable = 1,
    .gradient = extremum_gradient,
};

constinit const Primitive kReduceProd{
    .name = "ReduceProd",
    .doc =
        "(x, [axes]): products along the axes, or along all. Where x has zeros, derivatives are exact to third order.",
    .inputs = {1, 2},
    .arguments = "keep_dims",
    .infer = infer_reduction,
    .reference = [](Evaluation& node) { node.set(fold(node, 1, kWrappingMul)); },
    .differentiable = 1,
    .gradient = product_gradient,
};

constinit const Primitive kArgMax{
    .name = "ArgMax",
    .doc = "The place of the first (or `last`) largest (or `smallest`) element along `axis`.",
    .arguments = "axis keep_dims smallest last",
    .infer = infer_arg_max,
    .reference = arg_max_elements,
};

PrimitiveTable reduction_primitives() {
  static constexpr std::array kTable{&kSumTo,     &kReduceSum,  &kReduceMean, &kReduceMax,
                                     &kReduceMin, &kReduceProd, &kArgMax};
  return kTable;
}

}  // namespace backflow
