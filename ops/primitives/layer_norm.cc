// Layer and RMS normalisation, and their gradient. A row is all that lies along the axes from `axis` on.
#include "ops/layer_norm.h"

#include <cmath>

#include "kernels/normalize.h"
#include "ops/native/moments.h"
#include "ops/normalization.h"
#include "ops/reference.h"
#include "ops/shorthand.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

struct NormSettings {
  /// LayerNormGradient takes no epsilon.
  static NormSettings of(Args args) { return {args.integer("axis", -1), args.flag("rms")}; }
  static double epsilon(Args args) { return args.real("epsilon"); }
  Arguments arguments() const { return {{"axis", axis}, {"rms", rms}}; }

  int first_axis(const Shape& x) const { return checked_axis(axis, x.rank()); }
  kernels::NormalizedRows rows(const Shape& x) const {
    return {product(x, 0, first_axis(x)), product(x, first_axis(x), x.rank()), !rms};
  }
  Shape moment_shape(Shape x) const {
    for (int i = first_axis(x); i < x.rank(); ++i) x[i] = 1;
    return x;
  }

  int64_t axis;
  bool rms;
};

void require_fit(const Shape& part, const Shape& x, std::string_view role) {
  bool fits = part.rank() <= x.rank();
  for (int i = 0; fits && i < part.rank(); ++i)
    fits = part[i] == 1 || dims_agree(part[i], x[i + x.rank() - part.rank()]);
  if (!fits) fail("the {} has the shape {}, which does not broadcast to {}", role, to_string(part), to_string(x));
}

void infer_norm(Inference& node) {
  require_same_dtype(node, node.input_count());
  if (!(NormSettings::epsilon(node.args) >= 0)) fail("epsilon must not be negative");
  const auto settings = NormSettings::of(node.args);
  require_fit(node.shape(1), node.shape(0), "scale");
  if (node.input_count() == 3) require_fit(node.shape(2), node.shape(0), "bias");
  infer_same_float(node);
  for (size_t i = 1; i < 3; ++i) node.set(node.dtype(0), settings.moment_shape(node.shape(0)), i);
}

void infer_layer_norm_gradient(Inference& node) {
  require_same_dtype(node, 5);
  const Shape& x = node.shape(1);
  const Shape moments = NormSettings::of(node.args).moment_shape(x);
  if (!shapes_agree(node.shape(0), x) || !shapes_agree(node.shape(3), moments) ||
      !shapes_agree(node.shape(4), moments)) {
    fail("the gradient and the moments do not fit {}", to_string(node.input(1)));
  }
  if (node.output_count() != node.input_count() - 3) fail("it takes the shape of the bias if it has a third output");
  require_fit(node.shape(2), x, "scale");
  infer_same_float(node);
  node.set(node.dtype(0), node.shape(2), 1);
  if (const auto bias = node.input_count() == 6 ? shape_operand(node, 5) : std::nullopt) {
    require_fit(*bias, x, "bias");
    node.set(node.dtype(0), *bias, 2);
  }
}

template <class Term>
double row_mean(int64_t row, int64_t width, Term term) {
  double total = 0;
  for (int64_t i = row * width; i < (row + 1) * width; ++i) total += term(i);
  return total / static_cast<double>(std::max<int64_t>(width, 1));
}

void norm_elements(Evaluation& node) {
  const kernels::NormalizedRows rows = NormSettings::of(node.args).rows(node.shape());
  const Elements<double> x(node.input(0));
  const Elements<double> scale(broadcast_to(node.input(1), node.shape()));
  const Elements<double> bias(
      broadcast_to(node.input_count() == 3 ? node.input(2) : Tensor::scalar(0.0), node.shape()));
  const double epsilon = NormSettings::epsilon(node.args);
  Result<double> y(node.shape());
  Result<double> mean({rows.count});
  Result<double> factor({rows.count});
  for (int64_t r = 0; r < rows.count; ++r) {
    if (rows.centred) mean[r] = row_mean(r, rows.width, [&](int64_t i) { return x[i]; });
    const double variance = row_mean(r, rows.width, [&](int64_t i) { return (x[i] - mean[r]) * (x[i] - mean[r]); });
    factor[r] = 1 / std::sqrt(variance + epsilon);
    for (int64_t i = r * rows.width; i < (r + 1) * rows.width; ++i) {
      y[i] = (x[i] - mean[r]) * factor[r] * scale[i] + bias[i];
    }
  }
  node.set(y);
  node.set(mean, 1);
  node.set(factor, 2);
}

template <class Term>
Tensor summed_to(const Shape& part, const Shape& whole, Term term) {
  Result<double> sums(part);
  int64_t i = 0;
  for_each_offset(Strided::broadcast(part, whole), [&](int64_t at) { sums[at] += term(i++); });
  return sums;
}

void layer_norm_gradient_elements(Evaluation& node) {
  const kernels::NormalizedRows rows = NormSettings::of(node.args).rows(node.shape());
  const Elements<double> g(node.input(0));
  const Elements<double> x(node.input(1));
  const Elements<double> scale(broadcast_to(node.input(2), node.shape()));
  const Elements<double> given(node.input(3));
  const Elements<double> factor(node.input(4));
  // The given mean may be the row's own, rounded.
  Result<double> mean({rows.count});
  for (int64_t r = 0; r < rows.count; ++r) {
    const double own = row_mean(r, rows.width, [&](int64_t i) { return x[i]; });
    mean[r] = rows.centred && node.dtype() == DType::kFloat32 && static_cast<float>(own) == given[r] ? own : given[r];
  }
  const auto unit = [&](int64_t i) { return (x[i] - mean[i / rows.width]) * factor[i / rows.width]; };
  Result<double> dx(node.shape());
  for (int64_t r = 0; r < rows.count; ++r) {
    const double level = rows.centred ? row_mean(r, rows.width, [&](int64_t i) { return g[i] * scale[i]; }) : 0;
    const double slope = row_mean(r, rows.width, [&](int64_t i) { return g[i] * scale[i] * unit(i); });
    for (int64_t i = r * rows.width; i < (r + 1) * rows.width; ++i) {
      dx[i] = factor[r] * (g[i] * scale[i] - level - unit(i) * slope);
    }
  }
  node.set(dx);
  node.set(summed_to(node.shape(1), node.shape(), [&](int64_t i) { return g[i] * unit(i); }), 1);
  if (node.output_count() == 3) node.set(summed_to(node.shape(2), node.shape(), [&](int64_t i) { return g[i]; }), 2);
}

// The fast kernels take a scale and a bias that are one whole row.
bool is_fast(const Inference& node, const Shape& scale, const Shape& bias) {
  const Shape& x = node.shape(0);
  const auto settings = NormSettings::of(node.args);
  const int row_rank = x.rank() - settings.first_axis(x);
  const auto is_row = [&](const Shape& part) {
    return part.size() == settings.rows(x).width && product(part, 0, std::max(part.rank() - row_rank, 0)) == 1;
  };
  return x.size() > 0 && is_row(scale) && is_row(bias);
}

Kernel prepare_norm(const Inference& node) {
  if (!is_fast(node, node.shape(1), node.shape(node.input_count() - 1))) return {};
  const kernels::NormalizedRows rows = NormSettings::of(node.args).rows(node.shape(0));
  const double epsilon = NormSettings::epsilon(node.args);
  const bool bias = node.input_count() == 3;
  if (node.dtype(0) == DType::kFloat64) return native::layer_norm_kernel(rows, epsilon, bias);
  return [=](const Operands& at) {
    kernels::layer_norm(rows, epsilon, at.in(0), at.in(1), bias ? at.in(2) : nullptr, at.out(), at.out(1), at.out(2));
  };
}

Kernel prepare_layer_norm_gradient(const Inference& node) {
  if (!is_fast(node, node.shape(2), node.output(node.output_count() - 1).shape)) return {};
  const kernels::NormalizedRows rows = NormSettings::of(node.args).rows(node.shape(0));
  const bool bias = node.output_count() == 3;
  if (node.dtype(0) == DType::kFloat64) return native::layer_norm_gradient_kernel(rows, bias);
  return [=](const Operands& at) {
    kernels::layer_norm_gradient(rows, {at.in(0), at.in(1), at.in(2), at.in(3), at.in(4)}, at.out(), at.out(1),
                                 bias ? at.out(2) : nullptr);
  };
}

// Sums and means of each row, in simple primitives.
class Rows {
 public:
  Rows(NormSettings settings, Value x) : centred(!settings.rms) {
    const Value all = count_to(as_scalar(shape_of(shape_of(x))));
    axes_ = emit(kSlice, {all, integers(x.graph(), {settings.axis}), integers(x.graph(), {kToEnd})});
  }
  Value sum(Value x) const { return emit(kReduceSum, {x, axes_}, {{"keep_dims", 1}}); }
  Value mean(Value x) const { return emit(kReduceMean, {x, axes_}, {{"keep_dims", 1}}); }
  Value width(Value x) const { return cast_like(emit(kReduceProd, {emit(kGather, {shape_of(x), axes_})}), x); }
  // x - level, and less what the level lost to rounding if it is the row's own mean.
  Value deviation(Value x, Value level) const {
    const Value rough = x - level;
    if (!centred) return rough;
    const Value lost = emit(kStopGradient, {mean(rough)});
    const Value is_own = equal(level + lost, level);
    return rough - select(is_own, lost, scalar_like(x, 0));
  }
  // v, without its parts along the normalised rows and along a constant.
  Value project(Value v, Value unit) const {
    const Value rest = v - unit * mean(v * unit);
    return centred ? rest - mean(v) : rest;
  }

  const bool centred;

 private:
  Value axes_;
};

void norm_gradient(Backward& back) {
  const auto [x, scale] = back.inputs<2>();
  const Value mean = back.output(1);
  const Value factor = back.output(2);
  std::vector<Value> terms;
  if (back.grad()) {
    std::vector<Value> inputs{back.grad(), x, scale, mean, factor};
    if (back.wants(2)) inputs.push_back(shape_of(back.input(2)));
    const Arguments arguments = NormSettings::of(back.args).arguments();
    const Values& parts = x.graph().add(kLayerNormGradient, inputs, arguments, inputs.size() - 3).outputs;
    terms.push_back(parts[0]);
    for (size_t i = 1; i < parts.size(); ++i) {
      if (back.wants(i)) back.give(i, parts[i]);
    }
  }
  if (!back.wants(0)) return;
  if (back.grad(1) || back.grad(2)) {
    const Rows rows(NormSettings::of(back.args), x);
    const Value width = rows.width(x);
    if (back.grad(1) && rows.centred) terms.push_back(broadcast(back.grad(1) / width, shape_of(x)));
    if (back.grad(2)) {
      const Value slope = back.grad(2) * factor * factor / width;
      terms.push_back(rows.deviation(x, mean) * factor * -slope);
    }
  }
  if (!terms.empty()) back.give(0, terms.size() == 1 ? terms[0] : emit(kSum, terms));
}

void layer_norm_second_gradient(Backward& back) {
  const auto [g, x, scale, mean, factor] = back.inputs<5>();
  const std::vector<Value> h = dense_gradients(back, back.node.outputs.size());
  const Rows rows(NormSettings::of(back.args), x);
  const Value deviation = rows.deviation(x, mean);
  const Value unit = deviation * factor;
  const Value scaled = g * scale;
  const Value d_scaled = rows.project(h[0], unit) * factor;
  const Value through_slope = h[0] * rows.mean(scaled * unit);
  const Value through_unit = scaled * rows.mean(h[0] * unit);
  const Value through_dx = (through_slope + through_unit) * factor;
  const Value d_unit = h[1] * g - through_dx;
  const Value dx = d_unit * factor;
  if (back.wants(0)) {
    const Value through_scale = h[1] * unit;
    const Value dg = d_scaled * scale + through_scale;
    back.give(0, h.size() == 3 ? dg + h[2] : dg);
  }
  if (back.wants(1)) back.give(1, dx);
  if (back.wants(2)) back.give(2, sum_to(d_scaled * g, shape_of(scale)));
  if (back.wants(3)) back.give(3, -rows.sum(dx));
  if (back.wants(4)) {
    const Value direct = h[0] * rows.project(scaled, unit);
    back.give(4, rows.sum(direct + d_unit * deviation));
  }
}

// In float64, where no square of a float32 overflows and a large mean keeps its digits.
std::vector<Value> decompose_norm(const Node& node, const Inference& types) {
  const DType dtype = types.dtype(0);
  const Value x = cast(node.inputs[0], DType::kFloat64);
  const Rows rows(NormSettings::of(node.args()), x);
  const Value level = rows.centred ? rows.mean(x) : Value();
  const Value deviation = rows.centred ? x - level : x;
  const Value factor = inverse_deviation(rows.mean(deviation * deviation), NormSettings::epsilon(node.args()));
  const Value y = cast(deviation * factor, dtype) * node.inputs[1];
  const Value mean = rows.centred ? level : broadcast(scalar_like(x, 0), shape_of(factor));
  return {node.inputs.size() == 3 ? y + node.inputs[2] : y, cast(mean, dtype), cast(factor, dtype)};
}

std::vector<Value> decompose_layer_norm_gradient(const Node& node, const Inference& /*types*/) {
  const Values& in = node.inputs;
  const Value g = in[0];
  const Rows rows(NormSettings::of(node.args()), g);
  const Value rough = (in[1] - in[3]) * in[4];
  const Value unit = rows.centred ? rough - rows.mean(rough) : rough;  // Less what the mean lost to rounding.
  std::vector<Value> outputs{rows.project(g * in[2], unit) * in[4], sum_to(g * unit, shape_of(in[2]))};
  if (in.size() == 6) outputs.push_back(sum_to(g, in[5]));
  return outputs;
}

}  // namespace

constinit const Primitive kLayerNorm{
    .name = "LayerNorm",
    .doc =
        "(x, scale, [bias]) -> (y, mean, factor): (x - mean) * factor * scale + bias, where factor = 1 / sqrt(variance "
        "+ epsilon), over the axes from `axis` on. With `rms`, the mean is taken to be 0.",
    .inputs = {2, 3},
    .outputs = 3,
    .arguments = "axis epsilon rms",
    .infer = infer_norm,
    .reference = norm_elements,
    .prepare = prepare_norm,
    .gradient = norm_gradient,
    .decompose = decompose_norm,
};

constinit const Primitive kLayerNormGradient{
    .name = "LayerNormGradient",
    .doc = "(g, x, scale, mean, factor, [shape of bias]) -> (dx, dscale, [dbias]): the gradient of LayerNorm.",
    .inputs = {5, 6},
    .outputs = {2, 3},
    .arguments = "axis rms",
    .infer = infer_layer_norm_gradient,
    .reference = layer_norm_gradient_elements,
    .prepare = prepare_layer_norm_gradient,
    .differentiable = 5,
    .gradient = layer_norm_second_gradient,
    .decompose = decompose_layer_norm_gradient,
};

PrimitiveTable layer_norm_primitives() {
  static constexpr std::array kTable{&kLayerNorm, &kLayerNormGradient};
  return kTable;
}

}  // namespace backflow
