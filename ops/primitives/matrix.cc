// Matrix products.
#include <Eigen/Core>

#include "kernels/batch_axes.h"
#include "ops/float_kernels.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/settings.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

struct Product {
  Product(const Shape& a, const Shape& b, MatMulSettings settings)
      : transpose_a(settings.transpose_a), transpose_b(settings.transpose_b) {
    if (a.rank() < 2 || b.rank() < 2) fail("it takes matrices, not the shapes {} and {}", to_string(a), to_string(b));
    m = a[a.rank() - (transpose_a ? 1 : 2)];
    k = a[a.rank() - (transpose_a ? 2 : 1)];
    n = b[b.rank() - (transpose_b ? 2 : 1)];
    const int64_t k_of_b = b[b.rank() - (transpose_b ? 1 : 2)];
    if (!dims_agree(k, k_of_b)) fail("the inner dimensions {} and {} must match", k, k_of_b);
    batch_a = sub_shape(a, 0, a.rank() - 2);
    batch_b = sub_shape(b, 0, b.rank() - 2);
    batch = broadcast_shapes(batch_a, batch_b);
  }

  Shape shape() const { return batch + Shape{m, n}; }

  bool transpose_a;
  bool transpose_b;
  int64_t m, n, k;
  Shape batch_a, batch_b, batch;
};

template <class T>
void multiply_add(const Product& product, const T* a, const T* b, T* c) {
  using Stride = Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>;
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const auto view = [](const T* data, int64_t rows, int64_t columns, bool transposed) {
    return Eigen::Map<const Matrix, 0, Stride>(data, rows, columns, transposed ? Stride(1, rows) : Stride(columns, 1));
  };
  Eigen::Map<Matrix> result(c, product.m, product.n);
  const auto left = view(a, product.m, product.k, product.transpose_a);
  const auto right = view(b, product.k, product.n, product.transpose_b);
  // In bands of rows, so that a large product can be cancelled.
  const int64_t band = std::max<int64_t>(16, (int64_t{1} << 29) / std::max<int64_t>(right.size(), 1));
  for (int64_t top = 0; top < product.m; top += band) {
    stop_if_cancelled();
    const int64_t rows = std::min(band, product.m - top);
    if constexpr (std::is_floating_point_v<T>) {
      result.middleRows(top, rows).noalias() += left.middleRows(top, rows) * right;
    } else {
      result.middleRows(top, rows).noalias() += left.middleRows(top, rows).lazyProduct(right);
    }
  }
}

// The result has the wide type. Integers are multiplied as unsigned, which wraps around.
Tensor multiply(const Product& product, const Tensor& a, const Tensor& b) {
  const auto compute = [&]<class T>(T) {
    const auto spread = [&](const Tensor& x) {
      return broadcast_to(x.cast(dtype_of<T>()), product.batch + sub_shape(x.shape(), x.rank() - 2, x.rank()));
    };
    const Tensor left = spread(a);
    const Tensor right = spread(b);
    Tensor result = Tensor::zeros(dtype_of<T>(), product.shape());
    for (int64_t i = 0; i < product.batch.size() && result.size() > 0; ++i) {
      multiply_add(product, left.data<T>() + i * product.m * product.k, right.data<T>() + i * product.k * product.n,
                   result.mutable_data<T>() + i * product.m * product.n);
    }
    return result;
  };
  return is_float(a.dtype()) ? compute(double{}) : compute(uint64_t{});
}

Kernel prepare_matmul(const Inference& node) {
  const Product product(node.shape(0), node.shape(1), MatMulSettings::of(node.args));
  const Strided a = Strided::broadcast(product.batch_a, product.batch);
  const Strided b = Strided::broadcast(product.batch_b, product.batch);
  const Strided c(product.batch);
  std::vector<kernels::BatchAxis> batch(product.batch.rank());
  for (int axis = 0; axis < product.batch.rank(); ++axis) {
    batch[axis] = {product.batch[axis], a.strides[axis] * product.m * product.k,
                   b.strides[axis] * product.k * product.n, c.strides[axis] * product.m * product.n};
  }
  const auto merged = kernels::merge_batch_axes(batch);
  if (!merged) return {};
  const std::array<kernels::BatchAxis, 2> axes = *merged;
  const kernels::Gemm gemm{product.m, product.n, product.k, product.transpose_a, product.transpose_b};
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [gemm, axes](const Operands& at) {
      const kernels::GemmOperands<T> operands{at.in<T>(0), at.in<T>(1), at.out<T>()};
      axes[0].count == 1 ? kernels::gemm(gemm, operands) : kernels::gemm_batched(gemm, operands, axes[1], axes[0]);
    };
  });
}

void matmul_gradient(Backward& back) {
  const auto [a, b] = back.inputs<2>();
  const Value g = back.grad();
  const auto [ta, tb] = MatMulSettings::of(back.args);
  if (back.wants(0)) back.give(0, sum_to(ta ? matmul(b, g, tb, true) : matmul(g, b, false, !tb), shape_of(a)));
  if (back.wants(1)) back.give(1, sum_to(tb ? matmul(g, a, true, ta) : matmul(a, g, !ta, false), shape_of(b)));
}

Shape as_matrix(const Shape& shape, int64_t axis) {
  const int split = checked_axis(axis, shape.rank());
  return {product(shape, 0, split), product(shape, split, shape.rank())};
}

void infer_linear(Inference& node) {
  require_float(node, 0);
  require_same_dtype(node, 3);
  const auto settings = LinearSettings::of(node.args);
  const int axis = checked_axis(settings.axis, node.rank(0));
  const Shape x = as_matrix(node.shape(0), axis);
  const Shape w = as_matrix(node.shape(1), settings.axis_w);
  if (!dims_agree(x[1], w[1]))
    fail("each row of the input has {} elements, but each row of the weight has {}", x[1], w[1]);
  if (!shapes_agree(node.shape(2), {w[0]}))
    fail("the bias must be a vector of {}, one for each row of the weight", w[0]);
  node.set(node.dtype(0), sub_shape(node.shape(0), 0, axis) + Shape{w[0]});
}

void linear_elements(Evaluation& node) {
  const auto matrix = [&](size_t i, int64_t axis) {
    return node.input(i).reshaped(as_matrix(node.input(i).shape(), axis));
  };
  const auto settings = LinearSettings::of(node.args);
  const Tensor x = matrix(0, settings.axis);
  const Tensor w = matrix(1, settings.axis_w);
  const Tensor y = multiply(Product(x.shape(), w.shape(), {.transpose_b = true}), x, w);
  node.set(combine(y, node.input(2), y.shape(), kWrappingAdd));
}

Kernel prepare_linear(const Inference& node) {
  const Shape x = as_matrix(node.shape(0), LinearSettings::of(node.args).axis);
  const kernels::Gemm gemm{.m = x[0], .n = node.shape(2)[0], .k = x[1], .transpose_b = true};
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [gemm](const Operands& at) { kernels::gemm<T>(gemm, {at.in<T>(0), at.in<T>(1), at.out<T>(), at.in<T>(2)}); };
  });
}

void linear_gradient(Backward& back) {
  const auto [x, w, b] = back.inputs<3>();
  const auto [axis, axis_w] = LinearSettings::of(back.args);
  const Value g = flatten(back.grad(), -1);
  if (back.wants(0)) back.give(0, reshape(matmul(g, flatten(w, axis_w)), shape_of(x)));
  if (back.wants(1)) back.give(1, reshape(matmul(g, flatten(x, axis), true), shape_of(w)));
  if (back.wants(2)) back.give(2, sum_to(g, shape_of(b)));
}

}  // namespace

constinit const Primitive kMatMul{
    .name = "MatMul",
    .doc = "Multiplies the matrices in the last two axes. The other axes broadcast.",
    .inputs = 2,
    .arguments = "transpose_a transpose_b",
    .traits = kIsBilinear,
    .infer =
        [](Inference& node) {
          require_same_dtype(node, 2);
          node.set(node.dtype(0), Product(node.shape(0), node.shape(1), MatMulSettings::of(node.args)).shape());
        },
    .reference =
        [](Evaluation& node) {
          const Tensor& a = node.input(0);
          const Tensor& b = node.input(1);
          node.set(multiply(Product(a.shape(), b.shape(), MatMulSettings::of(node.args)), a, b));
        },
    .prepare = prepare_matmul,
    .operations =
        [](const Inference& node) {
          return sums_of_products(node.output().shape,
                                  Product(node.shape(0), node.shape(1), MatMulSettings::of(node.args)).k);
        },
    .gradient = matmul_gradient,
};

constinit const Primitive kLinear{
    .name = "Linear",
    .doc =
        "(x, w, b): x times w transposed, plus b. The axes of x from `axis` on, and of w from `axis_w` on, are a row.",
    .inputs = 3,
    .arguments = "axis axis_w",
    .traits = kIsBilinear,
    .infer = infer_linear,
    .reference = linear_elements,
    .prepare = prepare_linear,
    .gradient = linear_gradient,
};

PrimitiveTable matrix_primitives() {
  static constexpr std::array kTable{&kMatMul, &kLinear};
  return kTable;
}

}  // namespace backflow
