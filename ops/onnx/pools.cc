// ONNX's pools.
#include <cmath>
#include <numeric>

#include "ops/onnx/norms.h"
#include "ops/onnx/tables.h"
#include "ops/onnx/windows.h"
#include "ops/window.h"

namespace backflow::onnx {
namespace {

Arguments pool_geometry(Args args) {
  if (args.integers("kernel_shape").empty()) fail("the argument \"kernel_shape\" is missing");
  return window_geometry(args);
}

// The offset of each element, perhaps with the spatial axes laid out in reverse.
Value offsets_in(Value x, size_t spatial_rank, bool column_major) {
  if (!column_major) return offsets_of(x);
  std::vector<int64_t> order(spatial_rank + 2);
  std::iota(order.begin(), order.end(), 0);
  std::reverse(order.begin() + 2, order.end());
  return transpose(offsets_of(transpose(x, order)), order);
}

void max_pool(Lowering& op) {
  const Value x = op.input(0);
  const Arguments geometry = pool_geometry(op.args);
  op.set(emit(kMaxPool, {x}, geometry));
  if (!op.has_output(1)) return;
  const Value offsets = offsets_in(x, op.args.integers("kernel_shape").size(), op.args.flag("storage_order"));
  op.set(emit(kMaxPoolSelect, {offsets, x}, geometry), 1);
}

void average_pool(Lowering& op) {
  Arguments geometry = pool_geometry(op.args);
  if (op.args.flag("count_include_pad")) geometry.emplace_back("count_padding", 1);
  op.set(emit(kAveragePool, {op.input(0)}, std::move(geometry)));
}

Value lp_power(Value x, double p) {
  if (!(p > 0)) fail("p must be positive, not {}", p);
  if (p == 2) return x * x;
  const Value size = emit(kAbs, {x});
  return p == 1 ? size : emit(kPow, {size, float_like(x, p)});
}

// Its gradient at 0 is 0.
Value lp_root(Value sum, double p) {
  if (p == 1) return sum;
  const Value zero = scalar_like(sum, 0);
  const Value vanishes = equal(sum, zero);
  const Value safe = select(vanishes, scalar_like(sum, 1), sum);
  return select(vanishes, zero, p == 2 ? emit(kSqrt, {safe}) : emit(kPow, {safe, float_like(sum, 1 / p)}));
}

// What to divide each plane by, so that the powers of its largest element are in range. Mostly that is 1.
Value lp_unit(Value x, double p) {
  constexpr double kMostOrders = 70;
  const Value largest = emit(kStopGradient, {emit(kMaxPool, {emit(kAbs, {x})})});
  const Value orders = emit(kLog, {largest}) * p;
  const Value size = emit(kAbs, {orders});
  const Value is_far = less(scalar_like(x, kMostOrders), size);
  const Value needs_unit = emit(kAnd, {is_far, less(size, scalar_like(x, kInfinity))});
  // A huge plane is brought down no further than it must be, for the sake of its small windows.
  const Value is_huge = less(scalar_like(x, 0), orders);
  const Value unit = select(is_huge, largest * std::exp(-kMostOrders / p), largest);
  return select(needs_unit, unit, scalar_like(x, 1));
}

void lp_pool(Lowering& op) {
  const double p = op.args.real("p", 2);
  const Value unit = p > 1 ? lp_unit(op.input(0), p) : Value();
  const Value powers = lp_power(unit ? op.input(0) / unit : op.input(0), p);
  Arguments geometry = pool_geometry(op.args);
  geometry.emplace_back("count_padding", 1);
  Value means = emit(kAveragePool, {powers}, geometry);
  const std::span<const int64_t> kernel = op.args.integers("kernel_shape");
  if (const Args given(geometry); given.has("rounding") && given.has("strides") && !given.has("padding")) {
    // A last window that hangs over must still be divided by its whole size, so it gets padding to lie on.
    const std::span<const int64_t> strides = given.integers("strides");
    std::vector<int64_t> pads(given.integers("pads").begin(), given.integers("pads").end());
    pads.resize(2 * strides.size());
    for (size_t i = 0; i < strides.size(); ++i) pads[strides.size() + i] += strides[i] - 1;
    std::erase_if(geometry,
                  [](const Argument& argument) { return argument.name == "pads" || argument.name == "rounding"; });
    geometry.emplace_back("pads", std::move(pads));
    const Value shape = shape_of(means);
    means = emit(kSlice, {emit(kAveragePool, {powers}, geometry), shape - shape, shape});
  }
  const Value norms = lp_root(means * std::accumulate(kernel.begin(), kernel.end(), 1.0, std::multiplies<double>()), p);
  op.set(unit ? norms * unit : norms);
}

Value spatial_axes(Value x) {
  const Value rank = as_scalar(rank_of(x));
  return count_from(scalar_like(rank, 2), rank);
}

Value over_space(const Primitive& reduction, Value x) {
  return emit(reduction, {x, spatial_axes(x)}, {{"keep_dims", 1}});
}

void global_lp_pool(Lowering& op) { op.set(lp_norms(op.input(0), spatial_axes(op.input(0)), op.args.real("p", 2))); }

void max_unpool(Lowering& op) {
  pool_geometry(op.args);
  const Value x = op.input(0);
  const Value dims = dimensions(x, 2);
  const Pads pads(op.args, dims);
  const Value gaps = plus(dims, -1);
  const Value starts = gaps * per_axis(op.args, "strides", dims, 1);
  const Value sizes = starts + per_axis(op.args, "kernel_shape", dims, 1) - pads.before - pads.after;
  const Value shape = join({dimensions(x, 0, 2), sizes});
  const Value places = as_vector(expect_shape(op.input(1), shape_of(x), "the indices"));
  const Value zeros = broadcast(scalar_like(x, 0), join({product_of(shape), integers(op.graph, {1})}));
  const Value y = reshape(scatter(zeros, unsqueeze(as_vector(x), 1), places), shape);
  op.set(op.has_input(2) ? extended(y, op.input(2)) : y);
}

}  // namespace

OperatorTable pooling_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "MaxPool",
       .doc = "x -> (y, [indices]): the maximum of each window, and its offset in x.",
       .outputs = {1, 2},
       .arguments = "kernel_shape strides dilations pads auto_pad ceil_mode storage_order",
       .lower = max_pool},
      {.name = "AveragePool",
       .doc = "The mean of each window.",
       .arguments = "kernel_shape strides dilations pads auto_pad ceil_mode count_include_pad",
       .lower = average_pool},
      {.name = "LpPool",
       .doc = "The p-norm of each window.",
       .arguments = "kernel_shape strides dilations pads auto_pad ceil_mode p",
       .lower = lp_pool},
      {.name = "GlobalMaxPool", .doc = "The maximum of each channel.", .primitive = &kMaxPool},
      {.name = "GlobalAveragePool",
       .doc = "The mean of each channel.",
       .lower = [](Lowering& op) { op.set(over_space(kReduceMean, op.input(0))); }},
      {.name = "GlobalLpPool", .doc = "The p-norm of each channel.", .arguments = "p", .lower = global_lp_pool},
      {.name = "MaxUnpool",
       .doc = "(x, indices, [shape]): zeros, with x at the offsets that MaxPool gave. A shape adds zeros at the ends.",
       .inputs = {2, 3},
       .arguments = "kernel_shape strides pads",
       .lower = max_unpool},
  };
  return kTable;
}

}  // namespace backflow::onnx
