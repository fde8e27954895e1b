// Lets a batch of matrix products read its operands where they lie, and write its result where it is wanted.
//
//   Transpose(MatMul(Transpose(Reshape(q)) * 0.125, Transpose(Reshape(k))))   =>   StridedProduct(q, k) alpha=0.125
//
// The transposes, reshapes and splits around attention's products become strides, and its scalings become `alpha`.
#include "passes/strided_products.h"

#include <cmath>

#include "kernels/batch_axes.h"
#include "ops/float_kernels.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/settings.h"
#include "ops/type_rules.h"
#include "passes/fused.h"

namespace backflow {
namespace {

// `scale` times some of the elements of `base`.
struct View {
  Value base;
  Strided part;
  double scale = 1;
};

Strided permuted(const Strided& part, const Shape& order) {
  Strided result = part;
  for (int axis = 0; axis < order.rank(); ++axis) {
    result.shape[axis] = part.shape[order[axis]];
    result.strides[axis] = part.strides[order[axis]];
  }
  return result;
}

Strided with_last_two_swapped(Strided part) {
  const int last = part.shape.rank() - 1;
  std::swap(part.shape[last - 1], part.shape[last]);
  std::swap(part.strides[last - 1], part.strides[last]);
  return part;
}

// The same elements in the same order, unless an axis of `shape` would span a gap between them.
std::optional<Strided> reshaped(const Strided& part, const Shape& shape) {
  Strided result(shape);
  result.offset = part.offset;
  int next = part.shape.rank();
  int64_t left = 1, stride = 1;  // of a run of old axes that step evenly
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    while (left % shape[axis] != 0) {
      if (part.shape[--next] == 1) continue;
      if (left == 1) stride = part.strides[next];
      if (part.strides[next] != stride * left) return {};
      left *= part.shape[next];
    }
    result.strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  return result;
}

// The ways to reach a value, the furthest back first. The last is the value itself.
std::vector<View> views_of(Rewriter& edit, Value value, int depth = 0) {
  constexpr int kDeepest = 8;
  const Shape shape = edit.type(value).shape;
  const Node* node = value->node;
  const auto is_constant = [&](Value input) { return edit.types.constant(input) != nullptr; };
  std::vector<View> views;
  if (node != nullptr && depth < kDeepest && edit.types.is_static(*node)) {
    if (const std::optional<Scaling> scaling = as_scaling(edit.types, *node)) {
      views = views_of(edit, scaling->x, depth + 1);
      // The scale of an operand is that of one node, so that it stays moderate.
      std::erase_if(views, [](const View& view) { return view.scale != 1; });
      for (View& view : views) view.scale = scaling->factor;
    } else if (node->is(kTranspose)) {
      views = views_of(edit, node->inputs[0], depth + 1);
      for (View& view : views) view.part = permuted(view.part, order_of(*node, shape.rank()));
    } else if (node->is(kReshape) && is_constant(node->inputs[1])) {
      for (const View& view : views_of(edit, node->inputs[0], depth + 1)) {
        if (const std::optional<Strided> part = reshaped(view.part, shape))
          views.push_back({view.base, *part, view.scale});
      }
    } else if (node->is(kSplit) && std::all_of(node->inputs.begin() + 1, node->inputs.end(), is_constant)) {
      const int axis = checked_axis(node->args().integer("axis"), shape.rank());
      int64_t start = 0;
      for (int i = 0; i < value->index; ++i) start += edit.type(node->outputs[i]).shape[axis];
      views = views_of(edit, node->inputs[0], depth + 1);
      for (View& view : views) {
        view.part.shape = shape;
        view.part.offset += start * view.part.strides[axis];
      }
    }
  }
  views.push_back({value, Strided(shape)});
  return views;
}

// What the kernel is given.
struct Arrangement {
  kernels::Gemm gemm;
  std::array<kernels::BatchAxis, 2> axes{};  // the inner one first
  bool swapped = false;                      // whether it computes the transpose of b times that of a
};

// The operands have the batch axes of the result, with a stride of 0 where they repeat.
struct Product {
  static Strided read_part(Args args, std::string_view name) {
    const std::span<const int64_t> numbers = args.integers(name);
    const size_t rank = numbers.size() / 2;
    Strided part{Shape(numbers.first(rank))};
    std::copy_n(numbers.begin() + rank, rank, part.strides.begin());
    part.offset = numbers.back();
    return part;
  }
  static Argument write_part(const char* name, const Strided& part) {
    std::vector<int64_t> numbers(part.shape.begin(), part.shape.end());
    numbers.insert(numbers.end(), part.strides.begin(), part.strides.begin() + part.shape.rank());
    numbers.push_back(part.offset);
    return {name, std::move(numbers)};
  }
  static Product of(Args args) {
    return {read_part(args, "a"), read_part(args, "b"), Shape(args.integers("order")), args.real("alpha")};
  }
  Arguments arguments() const {
    return {write_part("a", a),
            write_part("b", b),
            {"order", std::vector(order.begin(), order.end())},
            exact_real("alpha", alpha)};
  }

  Shape plain_shape() const { return sub_shape(a.shape, 0, order.rank() - 1) + Shape{b.shape[order.rank() - 1]}; }
  Shape shape() const { return permuted(Strided(plain_shape()), order).shape; }

  std::optional<Arrangement> arrange() const {
    const int rows = order.rank() - 2, columns = rows + 1;
    const auto runs_along = [](const Strided& part, int axis) {
      return part.strides[axis] == 1 || part.shape[axis] == 1;
    };
    Strided c(plain_shape());
    for (int axis = 0; axis < order.rank(); ++axis) c.strides[order[axis]] = Strided(shape()).strides[axis];
    Arrangement plan{.swapped = !runs_along(c, columns)};
    const Strided left = plan.swapped ? with_last_two_swapped(b) : a;
    const Strided right = plan.swapped ? with_last_two_swapped(a) : b;
    if (plan.swapped) c = with_last_two_swapped(c);
    const auto is_matrix = [&](const Strided& part) { return runs_along(part, columns) || runs_along(part, rows); };
    if (!is_matrix(left) || !is_matrix(right) || !runs_along(c, columns)) return {};
    const auto leading = [&](const Strided& part) { return part.strides[runs_along(part, columns) ? rows : columns]; };
    plan.gemm = {.m = c.shape[rows],
                 .n = c.shape[columns],
                 .k = left.shape[columns],
                 .transpose_a = !runs_along(left, columns),
                 .transpose_b = !runs_along(right, columns),
                 .alpha = alpha,
                 .lda = leading(left),
                 .ldb = leading(right),
                 .ldc = leading(c)};
    std::vector<kernels::BatchAxis> batch;
    batch.reserve(rows);
    for (int axis = 0; axis < rows; ++axis) {
      batch.push_back({c.shape[axis], left.strides[axis], right.strides[axis], c.strides[axis]});
    }
    const auto axes = kernels::merge_batch_axes(batch);
    if (!axes) return {};
    plan.axes = *axes;
    return plan;
  }

  Strided a, b;
  Shape order;  // of the result's axes, as for Transpose
  double alpha = 1;
};

constinit const Primitive kStridedProduct{
    .name = "StridedProduct",
    .inputs = 2,
    .infer = [](Inference& node) { node.set(node.dtype(0), Product::of(node.args).shape()); },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      const Product product = Product::of(node.args);
      return float_kernel(node.dtype(0), [&]<class T>(T) {
        return [plan = *product.arrange(), a = product.a.offset, b = product.b.offset](const Operands& at) {
          kernels::GemmOperands<T> operands{at.in<T>(0) + a, at.in<T>(1) + b, at.out<T>()};
          if (plan.swapped) std::swap(operands.a, operands.b);
          kernels::gemm_batched(plan.gemm, operands, plan.axes[1], plan.axes[0]);
        };
      });
    },
    .operations =
        [](const Inference& node) {
          return sums_of_products(node.output().shape, Product::of(node.args).arrange()->gemm.k);
        },
};

Strided as_operand(Strided part, bool transposed, const Shape& batch) {
  if (transposed) part = with_last_two_swapped(part);
  const int rank = part.shape.rank();
  Strided spread(batch + sub_shape(part.shape, rank - 2, rank));
  spread.offset = part.offset;
  for (int axis = 0; axis < spread.shape.rank(); ++axis) {
    const int own = axis - (spread.shape.rank() - rank);
    spread.strides[axis] = own < 0 || part.shape[own] != spread.shape[axis] ? 0 : part.strides[own];
  }
  return spread;
}

bool start(Rewriter& edit, const Node& node) {
  const Shape shape = edit.type(node.output()).shape;
  if (shape.size() == 0 || edit.type(node.inputs[0]).shape.size() == 0) return false;
  const Shape batch = sub_shape(shape, 0, shape.rank() - 2);
  Shape order;
  while (order.rank() < shape.rank()) order.push_back(order.rank());
  const auto [transpose_a, transpose_b] = MatMulSettings::of(node.args());
  const std::vector<View> rights = views_of(edit, node.inputs[1]);
  for (const View& a : views_of(edit, node.inputs[0])) {
    for (const View& b : rights) {
      const Product product{as_operand(a.part, transpose_a, batch), as_operand(b.part, transpose_b, batch), order,
                            a.scale * b.scale};
      if (product.arrange()) return edit.replace(node, emit(kStridedProduct, {a.base, b.base}, product.arguments()));
    }
  }
  return false;
}

bool extend(Rewriter& edit, const Node& node) {
  constexpr double kLargestAlpha = 0x1p36;
  const std::optional<Scaling> scaling = as_scaling(edit.types, node);
  if (!scaling && !node.is(kTranspose)) return false;
  const Node* maker = edit.sole_use_of(scaling ? scaling->x : node.inputs[0], kStridedProduct);
  if (maker == nullptr) return false;
  Product product = Product::of(maker->args());
  if (scaling) {
    product.alpha *= scaling->factor;
  } else {
    Shape order = order_of(node, product.order.rank());
    for (int axis = 0; axis < order.rank(); ++axis) order[axis] = product.order[order[axis]];
    product.order = order;
  }
  return std::abs(product.alpha) <= kLargestAlpha && std::abs(product.alpha) >= 1 / kLargestAlpha &&
         product.arrange() && edit.replace(node, emit(kStridedProduct, ValueList(maker->inputs), product.arguments()));
}

}  // namespace

Shape order_of(const Node& transpose, int rank) {
  const std::span<const int64_t> axes = transpose.args().integers("axes");
  Shape order;
  for (int axis = 0; axis < rank; ++axis)
    order.push_back(axes.empty() ? rank - 1 - axis : checked_axis(axes[axis], rank));
  return order;
}

std::optional<Scaling> as_scaling(const Types& types, const Node& node) {
  constexpr double kLargest = 1 << 12;
  std::optional<Scaling> scaling;
  if (node.is(kAffine)) {
    const auto [scale, shift] = AffineSettings::of(node.args());
    if (shift == 0 && std::signbit(shift)) scaling = {node.inputs[0], scale};
  }
  for (size_t i = node.is(kDiv) ? 1 : 0; (node.is(kMul) || node.is(kDiv)) && i < 2; ++i) {
    if (const std::optional<double> number = types.number(node.inputs[i]))
      scaling = {node.inputs[1 - i], node.is(kMul) ? *number : 1 / *number};
  }
  const bool fits = scaling && std::abs(scaling->factor) <= kLargest && std::abs(scaling->factor) >= 1 / kLargest &&
                    types[scaling->x].shape == types[node.output()].shape;
  return fits ? scaling : std::nullopt;
}

bool fuse_strided_product(Rewriter& edit, const Node& node) {
  return node.is(kMatMul) ? start(edit, node) : extend(edit, node);
}

}  // namespace backflow
