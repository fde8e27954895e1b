// The cross-entropy of logits against class labels, and its gradient.
#include "ops/softmax_loss.h"

#include <algorithm>
#include <cmath>

#include "kernels/softmax.h"
#include "ops/float_kernels.h"
#include "ops/reference.h"
#include "ops/shorthand.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

void require_labelled_rows(const Inference& node, size_t matrix) {
  const size_t labels = matrix + 1;
  require_float(node, matrix);
  require_integer(node, labels, "labels");
  if (node.rank(matrix) != 2) fail("it takes a matrix, not {}", to_string(node.input(matrix)));
  if (!shapes_agree(node.shape(labels), {node.shape(matrix)[0]})) {
    fail("it needs one label for each row of {}, not {}", to_string(node.input(matrix)), to_string(node.input(labels)));
  }
}

void infer_loss(Inference& node) {
  require_labelled_rows(node, 0);
  node.set(node.dtype(0), {node.shape(0)[0]}, 0);
  node.set(node.dtype(0), node.shape(0), 1);
}

void loss_elements(Evaluation& node) {
  const int64_t classes = node.shape(1)[1];
  const Elements<double> x(node.input(0));
  const Elements<int64_t> labels(node.input(1));
  Result<double> losses(node.shape(0));
  Result<double> softmax(node.shape(1));
  for (int64_t row = 0; row < losses.size(); ++row) {
    const int64_t first = row * classes;
    const double own = x[first + checked_label(labels[row], classes)];
    double top = own;
    double total = 0;
    for (int64_t i = first; i < first + classes; ++i) top = kLarger(top, x[i]);
    for (int64_t i = first; i < first + classes; ++i) total += softmax[i] = std::exp(x[i] - top);
    for (int64_t i = first; i < first + classes; ++i) softmax[i] /= total;
    losses[row] = top - own + std::log(total);
  }
  node.set(losses, 0);
  node.set(softmax, 1);
}

// Gives `make(T{}, Label{}, rows, classes)`. The labels follow the input `matrix`.
template <class Make>
Kernel labelled_kernel(const Inference& node, size_t matrix, const Make& make) {
  const Shape& shape = node.shape(matrix);
  const DType labels = node.dtype(matrix + 1);
  if (shape.size() == 0) return {};
  return float_kernel(node.dtype(matrix), [&](auto real) -> Kernel {
    if (labels == DType::kInt32) return make(real, int32_t{}, shape[0], shape[1]);
    return labels == DType::kInt64 ? Kernel(make(real, int64_t{}, shape[0], shape[1])) : Kernel();
  });
}

Kernel prepare_loss(const Inference& node) {
  return labelled_kernel(node, 0, []<class T, class Label>(T, Label, int64_t rows, int64_t classes) {
    return [=](const Operands& at) {
      kernels::softmax(rows, classes, 1, at.in<T>(0), at.out<T>(1));
      for (int64_t row = 0; row < rows; ++row) {
        const T* x = at.in<T>(0) + row * classes;
        const T* softmax = at.out<T>(1) + row * classes;
        const int64_t label = checked_label(at.in<Label>(1)[row], classes);
        // A probability near underflow has lost its digits, so go by way of the likeliest class.
        const int64_t known = softmax[label] > 1e-30F ? label : std::max_element(x, x + classes) - x;
        at.out<T>(0)[row] = x[known] - x[label] - std::log(softmax[known]);
      }
    };
  });
}

void loss_gradient(Backward& back) {
  const Value softmax = back.output(1);
  std::vector<Value> terms;
  if (back.grad(0)) terms.push_back(emit(kSoftmaxLossGradient, {back.grad(0), softmax, back.input(1)}));
  if (back.grad(1)) terms.push_back(emit(kSoftmaxGradient, {back.grad(1), softmax}));
  back.give(0, terms.size() == 1 ? terms[0] : emit(kSum, terms));
}

void infer_loss_gradient(Inference& node) {
  require_same_dtype(node, 2);
  require_labelled_rows(node, 1);
  if (!shapes_agree(node.shape(0), node.shape(2))) fail("the gradient must have the shape of the labels");
  node.set(node.dtype(1), node.shape(1));
}

template <class T, class Label>
void scaled_errors(int64_t rows, int64_t classes, const T* scales, const T* softmax, const Label* labels, T* errors) {
  for (int64_t row = 0; row < rows; ++row, softmax += classes, errors += classes) {
    const T scale = scales[row];
    const int64_t label = checked_label(labels[row], classes);
    if (scale == 0) {
      std::fill_n(errors, classes, T{0});
      continue;
    }
    for (int64_t i = 0; i < classes; ++i) errors[i] = scale * softmax[i];
    errors[label] = scale * (softmax[label] - 1);
  }
}

void loss_gradient_elements(Evaluation& node) {
  const Tensor scales = node.input(0).cast(DType::kFloat64);
  const Tensor softmax = node.input(1).cast(DType::kFloat64);
  const Tensor labels = node.input(2).cast(DType::kInt64);
  Tensor errors = Tensor::uninitialized(DType::kFloat64, node.shape());
  scaled_errors(labels.size(), node.shape()[1], scales.data<double>(), softmax.data<double>(), labels.data<int64_t>(),
                errors.mutable_data<double>());
  node.set(errors);
}

Kernel prepare_loss_gradient(const Inference& node) {
  return labelled_kernel(node, 1, []<class T, class Label>(T, Label, int64_t rows, int64_t classes) {
    return [=](const Operands& at) {
      scaled_errors(rows, classes, at.in<T>(0), at.in<T>(1), at.in<Label>(2), at.out<T>());
    };
  });
}

void loss_second_gradient(Backward& back) {
  const auto [scales, softmax, labels] = back.inputs<3>();
  const Value h = back.grad();
  const Value second_axis = integers(h.graph(), {1});
  const Value column = emit(kUnsqueeze, {scales, second_axis});
  if (back.wants(0)) {
    const Value own = emit(kGatherElements, {h, emit(kUnsqueeze, {labels, second_axis})}, {{"axis", 1}});
    back.give(0,
              emit(kSqueeze, {reduce(kReduceSum, h * unless_unused(softmax, column), {1}, true) - own, second_axis}));
  }
  if (back.wants(1)) back.give(1, h * column);
}

}  // namespace

int64_t checked_label(int64_t label, int64_t classes) {
  if (label < 0 || label >= classes) fail("the label {} is out of range for {} classes", label, classes);
  return label;
}

Value unless_unused(Value y, Value g, double stand_in) {
  const Value is_nan = emit(kNot, {equal(y, y)});
  const Value is_unused = emit(kAnd, {is_nan, equal(g, scalar_like(y, 0))});
  return select(is_unused, scalar_like(y, stand_in), y);
}

// A finite cost stays, since it is the weight's gradient.
Value weighted_cost(Value weight, Value cost) {
  const Value zero = scalar_like(cost, 0);
  const Value size = emit(kAbs, {cost});
  const Value is_wild = emit(kNot, {less(size, scalar_like(cost, kInfinity))});
  return weight * select(emit(kAnd, {is_wild, equal(weight, zero)}), zero, cost);
}

constinit const Primitive kSoftmaxLoss{
    .name = "SoftmaxLoss",
    .doc = "(logits, labels) -> (losses, softmax): for each row, -log of its softmax at its label.",
    .inputs = 2,
    .outputs = 2,
    .traits = kFallible,
    .infer = infer_loss,
    .reference = loss_elements,
    .prepare = prepare_loss,
    .differentiable = 1,
    .gradient = loss_gradient,
};

constinit const Primitive kSoftmaxLossGradient{
    .name = "SoftmaxLossGradient",
    .doc =
        "(g, softmax, labels): each row of the softmax, less 1 at its label, times its element of g. Where that is 0, "
        "so is the row.",
    .inputs = 3,
    .traits = kFallible,
    .infer = infer_loss_gradient,
    .reference = loss_gradient_elements,
    .prepare = prepare_loss_gradient,
    .differentiable = 2,
    .gradient = loss_second_gradient,
};

PrimitiveTable softmax_loss_primitives() {
  static constexpr std::array kTable{&kSoftmaxLoss, &kSoftmaxLossGradient};
  return kTable;
}

}  // namespace backflow
