// Convolution and its two transposes. The gradient of each of the three is made of the other two.
#include "kernels/conv.h"
#include "ops/channels.h"
#include "ops/native/windows.h"
#include "ops/reference.h"
#include "ops/type_rules.h"
#include "ops/window.h"

namespace backflow {
namespace {

struct Convolution {
  Convolution(Args args, const Shape& input, const Shape& weight)
      : Convolution(WindowSettings::of(args), input, weight) {}
  Convolution(const WindowSettings& settings, const Shape& input, const Shape& weight)
      : window(settings, input, &weight), x(input), w(weight), groups(checked_groups(settings.groups, weight)) {
    if (w[1] != kUnknownDim && !dims_agree(x[1], Shape{w[1], groups}.size())) {
      fail("the input has {} channels, but the weight takes {} in each of {} groups", x[1], w[1], groups);
    }
  }

  static int64_t checked_groups(int64_t groups, const Shape& weight) {
    if (groups < 1 || (weight[0] != kUnknownDim && weight[0] % groups != 0)) {
      fail("{} filters cannot be divided into {} groups", weight[0], groups);
    }
    return groups;
  }

  Shape output() const { return Shape{x[0], w[0]} + window.output_dims(); }
  void require_output(const Shape& given) const {
    if (!shapes_agree(given, output())) {
      fail("the convolution's output has the shape {}, not {}", to_string(output()), to_string(given));
    }
  }

  Window window;
  Shape x, w;
  int64_t groups;
};

// What one output position of one group reads: a row of the weight's length, with zeros for the padding.
class Patch {
 public:
  explicit Patch(const Convolution& conv) : conv_(conv), values_({product(conv.w, 1, conv.w.rank())}) {}

  // Calls `visit(patch)` at each position of each group of each example.
  template <class Visit>
  static void for_each(const Convolution& conv, Visit visit) {
    if (conv.output().size() == 0) return;
    Patch patch(conv);
    for (patch.group_ = 0; patch.group_ < conv.x[0] * conv.groups; ++patch.group_) {
      for (patch.position_ = 0; patch.position_ < conv.window.outputs(); ++patch.position_) {
        std::fill_n(&patch[0], patch.size(), 0);
        visit(patch);
      }
    }
  }

  double& operator[](int64_t i) { return values_[i]; }
  int64_t size() const { return values_.size(); }

  // Calls `visit(element of the patch, offset in x)`.
  template <class Visit>
  void for_each_input(Visit visit) {
    const int64_t channels = conv_.w[1];
    const int64_t taps = conv_.window.taps();
    const int64_t plane = conv_.window.inputs();
    conv_.window.for_each_tap(position_, [&](int64_t tap, int64_t offset) {
      for (int64_t c = 0; c < channels; ++c) visit(values_[c * taps + tap], (group_ * channels + c) * plane + offset);
    });
  }

  // Calls `visit(row of w, offset in y)`.
  template <class Visit>
  void for_each_filter(Visit visit) const {
    const int64_t filters = conv_.w[0] / conv_.groups;
    for (int64_t m = group_ * filters; m < (group_ + 1) * filters; ++m) {
      visit(m % conv_.w[0], m * conv_.window.outputs() + position_);
    }
  }

 private:
  const Convolution& conv_;
  Result<double> values_;
  int64_t group_ = 0;  // Counted through the batch.
  int64_t position_ = 0;
};

void infer_conv(Inference& node) {
  require_float(node, 0);
  require_same_dtype(node, node.input_count());
  const Convolution conv(node.args, node.shape(0), node.shape(1));
  if (node.input_count() == 3 && !shapes_agree(node.shape(2), {conv.w[0]})) {
    fail("the bias must be a vector of {}, one for each filter, not {}", conv.w[0], to_string(node.input(2)));
  }
  node.set(node.dtype(0), conv.output());
}

void infer_input_gradient(Inference& node) {
  require_float(node, 0);
  require_same_dtype(node, 2);
  const Shape& y = node.shape(0);
  const Shape& w = node.shape(1);
  const auto settings = WindowSettings::of(node.args);
  std::optional<Shape> x;
  if (node.input_count() == 3) {
    x = shape_operand(node, 2);
    if (!x) return;
  } else {
    const Shape dims = Window::input_dims(settings, y, w);
    x = Shape{y[0], product({w[1], Convolution::checked_groups(settings.groups, w)}, 0, 2)} + dims;
  }
  const Convolution conv(settings, *x, w);
  if (y.rank() > 1 && !dims_agree(y[1], w[0])) fail("the input has {} channels, but the weight takes {}", y[1], w[0]);
  conv.require_output(y);
  node.set(node.dtype(0), *x);
}

void infer_weight_gradient(Inference& node) {
  require_float(node, 0);
  require_same_dtype(node, 2);
  const std::optional<Shape> w = shape_operand(node, 2);
  if (!w) return;
  Convolution(node.args, node.shape(0), *w).require_output(node.shape(1));
  node.set(node.dtype(0), *w);
  if (node.output_count() == 2) node.set(node.dtype(0), {(*w)[0]}, 1);
}

void conv_elements(Evaluation& node) {
  const Convolution conv(node.args, node.input(0).shape(), node.input(1).shape());
  const Elements<double> x(node.input(0));
  const Elements<double> w(node.input(1));
  const Elements<double> bias(node.input_count() == 3 ? node.input(2) : Tensor::zeros(DType::kFloat64, {conv.w[0]}));
  Result<double> y(node.shape());
  Patch::for_each(conv, [&](Patch& patch) {
    patch.for_each_input([&](double& element, int64_t at) { element = x[at]; });
    patch.for_each_filter([&](int64_t filter, int64_t at) {
      double total = bias[filter];
      for (int64_t i = 0; i < patch.size(); ++i) total += patch[i] * w[filter * patch.size() + i];
      y[at] = total;
    });
  });
  node.set(y);
}

void input_gradient_elements(Evaluation& node) {
  const Elements<double> dy(node.input(0));
  const Elements<double> w(node.input(1));
  Result<double> dx(node.shape());
  Patch::for_each(Convolution(node.args, node.shape(), node.input(1).shape()), [&](Patch& patch) {
    patch.for_each_filter([&](int64_t filter, int64_t at) {
      for (int64_t i = 0; i < patch.size(); ++i) patch[i] += dy[at] * w[filter * patch.size() + i];
    });
    patch.for_each_input([&](double element, int64_t at) { dx[at] += element; });
  });
  node.set(dx);
}

void weight_gradient_elements(Evaluation& node) {
  const Elements<double> x(node.input(0));
  const Elements<double> dy(node.input(1));
  Result<double> dw(node.shape());
  Result<double> dbias({node.shape()[0]});
  Patch::for_each(Convolution(node.args, node.input(0).shape(), node.shape()), [&](Patch& patch) {
    patch.for_each_input([&](double& element, int64_t at) { element = x[at]; });
    patch.for_each_filter([&](int64_t filter, int64_t at) {
      for (int64_t i = 0; i < patch.size(); ++i) dw[filter * patch.size() + i] += dy[at] * patch[i];
      dbias[filter] += dy[at];
    });
  });
  node.set(dw);
  if (node.output_count() == 2) node.set(dbias, 1);
}

std::optional<kernels::Conv> fast_conv(const Inference& node, const Shape& x, const Shape& w) {
  const Convolution conv(node.args, x, w);
  if (node.dtype(0) != DType::kFloat32 || !conv.window.is_planar() || x.size() == 0 || w.size() == 0) return {};
  return kernels::Conv{x[0], x[1], w[0], conv.groups, conv.window.height(), conv.window.width()};
}

Kernel native_conv(const Inference& node, const Shape& x, const Shape& w, bool has_bias, native::ConvResult result) {
  const Convolution conv(node.args, x, w);
  if (x.size() == 0 || w.size() == 0 || conv.window.outputs() == 0) return {};
  return native::conv_kernel(node.dtype(0), {conv.window, x[0], conv.groups, w[1], w[0] / conv.groups, has_bias},
                             result);
}

Kernel prepare_conv(const Inference& node) {
  const auto conv = fast_conv(node, node.shape(0), node.shape(1));
  const bool bias = node.input_count() == 3;
  if (!conv) return native_conv(node, node.shape(0), node.shape(1), bias, native::ConvResult::kOutput);
  return [conv = *conv, bias](const Operands& data) {
    kernels::conv_forward(conv, data.in(0), data.in(1), bias ? data.in(2) : nullptr, data.out());
  };
}

Kernel prepare_input_gradient(const Inference& node) {
  const auto conv = fast_conv(node, node.output().shape, node.shape(1));
  if (!conv) return native_conv(node, node.output().shape, node.shape(1), false, native::ConvResult::kInputGradient);
  return
      [conv = *conv](const Operands& data) { kernels::conv_input_gradient(conv, data.in(0), data.in(1), data.out()); };
}

Kernel prepare_weight_gradient(const Inference& node) {
  const auto conv = fast_conv(node, node.shape(0), node.output().shape);
  const bool bias = node.output_count() == 2;
  if (!conv) return native_conv(node, node.shape(0), node.output().shape, bias, native::ConvResult::kWeightGradient);
  return [conv = *conv, bias](const Operands& data) {
    kernels::conv_weight_gradient(conv, data.in(0), data.in(1), data.out(), bias ? data.out(1) : nullptr);
  };
}

void conv_gradient(Backward& back) {
  const auto [x, w] = back.inputs<2>();
  const Value g = back.grad();
  const Arguments& geometry = back.args.all();
  if (back.wants(0)) back.give(0, emit(kConvInputGradient, {g, w, shape_of(x)}, geometry));
  if (back.wants(1)) {
    const Node& node = g.graph().add(kConvWeightGradient, {x, g, shape_of(w)}, geometry, back.wants(2) ? 2 : 1);
    for (size_t i = 0; i < node.outputs.size(); ++i) back.give(i + 1, node.outputs[i]);
  } else if (back.wants(2)) {
    back.give(2, channel_sums(g));
  }
}

void input_gradient_gradient(Backward& back) {
  const auto [dy, w] = back.inputs<2>();
  if (back.wants(0)) back.give(0, emit(kConv, {back.grad(), w}, back.args.all()));
  if (back.wants(1)) back.give(1, emit(kConvWeightGradient, {back.grad(), dy, shape_of(w)}, back.args.all()));
}

void weight_gradient_gradient(Backward& back) {
  const auto [x, dy] = back.inputs<2>();
  std::vector<Value> h = back.node.outputs.size() == 1 ? std::vector{back.grad()} : dense_gradients(back, 2);
  if (back.wants(0)) back.give(0, emit(kConvInputGradient, {dy, h[0], shape_of(x)}, back.args.all()));
  h.insert(h.begin(), x);
  if (back.wants(1)) back.give(1, emit(kConv, h, back.args.all()));
}

constexpr std::string_view kGeometry = "kernel strides dilations pads padding groups";

double operations_of(const Shape& y, const Shape& w) { return sums_of_products(y, product(w, 1, w.rank())); }
double conv_operations(const Inference& node) { return operations_of(node.output().shape, node.shape(1)); }

}  // namespace

constinit const Primitive kConv{
    .name = "Conv",
    .doc = "(x, w, [bias]): cross-correlation with w[filters, channels / groups, kernel...].",
    .inputs = {2, 3},
    .arguments = kGeometry,
    .traits = kIsBilinear,
    .infer = infer_conv,
    .reference = conv_elements,
    .prepare = prepare_conv,
    .operations = conv_operations,
    .gradient = conv_gradient,
};

constinit const Primitive kConvInputGradient{
    .name = "ConvInputGradient",
    .doc = "(dy, w, [shape of x]): the transpose of Conv in x. By default x has the shape that the windows fill.",
    .inputs = {2, 3},
    .arguments = kGeometry,
    .traits = kIsBilinear,
    .shape_input = 2,
    .infer = infer_input_gradient,
    .reference = input_gradient_elements,
    .prepare = prepare_input_gradient,
    .operations = [](const Inference& node) { return operations_of(node.shape(0), node.shape(1)); },
    .differentiable = 2,
    .gradient = input_gradient_gradient,
};

constinit const Primitive kConvWeightGradient{
    .name = "ConvWeightGradient",
    .doc = "(x, dy, shape of w) -> (dw, [dbias]): the transpose of Conv in its weight and bias.",
    .inputs = 3,
    .outputs = {1, 2},
    .arguments = kGeometry,
    .traits = kIsBilinear,
    .infer = infer_weight_gradient,
    .reference = weight_gradient_elements,
    .prepare = prepare_weight_gradient,
    .operations = [](const Inference& node) { return operations_of(node.shape(1), node.output().shape); },
    .differentiable = 2,
    .gradient = weight_gradient_gradient,
};

PrimitiveTable convolution_primitives() {
  static constexpr std::array kTable{&kConv, &kConvInputGradient, &kConvWeightGradient};
  return kTable;
}

}  // namespace backflow
