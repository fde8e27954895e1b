// ONNX's reductions, and running sums and products.
#include "ops/functions.h"
#include "ops/normalization.h"
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"
#include "ops/transforms.h"

namespace backflow::onnx {
namespace {

class Reducer {
 public:
  /// `axes` is an input from the opset `since` on.
  explicit Reducer(const Lowering& op, int64_t since = 18) : keeps_dims_(op.args.flag("keepdims", true)) {
    const bool takes_none_for_all = !op.args.flag("noop_with_empty_axes");
    if (is_input(op, 1, "axes", since)) {
      axes_ = as_vector(op.input(1));
      const Value rank = rank_of(op.input(0));
      // The range is empty unless the list is.
      if (takes_none_for_all) axes_ = join({axes_, count_from(shape_of(axes_) * rank, rank)});
    } else if (!op.args.integers("axes").empty() || !takes_none_for_all) {
      axes_ = integers(op.graph, op.args.integers("axes"));
    }
  }

  Value operator()(const Primitive& reduction, Value x) const { return apply(reduction, x, keeps_dims_); }
  Value keeping_dims(const Primitive& reduction, Value x) const { return apply(reduction, x, true); }

 private:
  Value apply(const Primitive& reduction, Value x, bool keep_dims) const {
    const Arguments arguments{{"keep_dims", keep_dims}};
    return axes_ ? emit(reduction, {x, axes_}, arguments) : emit(reduction, {x}, arguments);
  }

  bool keeps_dims_;
  Value axes_;  // null for all
};

template <const Primitive& Reduction>
void plain(Lowering& op) {
  op.set(Reducer(op)(Reduction, op.input(0)));
}

void sum(Lowering& op) { op.set(Reducer(op, 13)(kReduceSum, op.input(0))); }

void sum_of_magnitudes(Lowering& op) {
  const Reducer reducer(op);
  op.set(reducer(kReduceSum, emit(kAbs, {op.input(0)})));
}

void sum_of_squares(Lowering& op) {
  const Reducer reducer(op);
  op.set(reducer(kReduceSum, op.input(0) * op.input(0)));
}

void norm(Lowering& op) { op.set(cast_like(Reducer(op)(kReduceNorm, as_real(op.input(0))), op.input(0))); }

void log_sum(Lowering& op) {
  const Reducer reducer(op);
  op.set(cast_like(emit(kLog, {reducer(kReduceSum, as_real(op.input(0)))}), op.input(0)));
}

// The shift changes no value, so it needs no gradient. An infinite one would give NaN.
void log_sum_exp(Lowering& op) {
  const Reducer reducer(op);
  const Value x = as_real(op.input(0));
  const Value largest = emit(kStopGradient, {reducer.keeping_dims(kReduceMax, x)});
  const Value magnitude = emit(kAbs, {largest});
  const Value is_finite = less(magnitude, scalar_like(x, kInfinity));
  const Value shift = select(is_finite, largest, scalar_like(x, 0));
  const Value total = reducer(kReduceSum, emit(kExp, {x - shift}));
  // Only -inf sums to 0. The logarithm never sees that, so such a line gets the gradient 0.
  const Value vanishes = equal(total, scalar_like(x, 0));
  const Value safe_log = emit(kLog, {select(vanishes, scalar_like(x, 1), total)});
  const Value log = select(vanishes, scalar_like(x, -kInfinity), safe_log);
  op.set(cast_like(log + reshape(shift, shape_of(log)), op.input(0)));
}

template <bool kSmallest>
void arg_extremum(Lowering& op) {
  op.set(emit(kArgMax, op.inputs(),
              {{"axis", op.args.integer("axis", 0)},
               {"keep_dims", op.args.flag("keepdims", true)},
               {"smallest", kSmallest},
               {"last", op.args.flag("select_last_index")}}));
}

// Before opset 13 it works on the rows of a matrix, flattened at the axis.
void hardmax(Lowering& op) {
  const bool flattens = opset(op) < 13;
  const Value x = flattens ? flatten(op.input(0), op.args.integer("axis", 1)) : op.input(0);
  const int64_t axis = flattens ? 1 : op.args.integer("axis", -1);
  const Value best = emit(kArgMax, {x}, {{"axis", axis}, {"keep_dims", 1}});
  const Value y = cast_like(equal(positions(x, axis), best), x);
  op.set(flattens ? reshape(y, shape_of(op.input(0))) : y);
}

Arguments scan_arguments(const Lowering& op) {
  return {{"exclusive", op.args.flag("exclusive")}, {"reverse", op.args.flag("reverse")}};
}

// Adding -0 changes nothing, not even the sign of a zero.
void running_product(Lowering& op) {
  const Value x = op.input(0);
  Arguments arguments = scan_arguments(op);
  arguments.emplace_back("start", 1);
  const Value nothing = scalar_like(x, -0.0);
  op.set(emit(kRecurrence, {broadcast(nothing, shape_of(x)), x, op.input(1)}, std::move(arguments)));
}

constexpr OperatorType reduction(std::string_view name, std::string_view doc, void (*lower)(Lowering&)) {
  return {
      .name = name, .doc = doc, .inputs = {1, 2}, .arguments = "axes keepdims noop_with_empty_axes", .lower = lower};
}

}  // namespace

OperatorTable reduction_operators() {
  static constexpr OperatorType kTable[]{
      reduction("ReduceSum", "(x, [axes]): sums along the axes, or along all.", sum),
      reduction("ReduceMean", "(x, [axes]): means.", plain<kReduceMean>),
      reduction("ReduceMax", "(x, [axes]): maxima.", plain<kReduceMax>),
      reduction("ReduceMin", "(x, [axes]): minima.", plain<kReduceMin>),
      reduction("ReduceProd", "(x, [axes]): products.", plain<kReduceProd>),
      reduction("ReduceL1", "(x, [axes]): sums of magnitudes.", sum_of_magnitudes),
      reduction("ReduceL2", "(x, [axes]): roots of sums of squares.", norm),
      reduction("ReduceSumSquare", "(x, [axes]): sums of squares.", sum_of_squares),
      reduction("ReduceLogSum", "(x, [axes]): logarithms of sums.", log_sum),
      reduction("ReduceLogSumExp", "(x, [axes]): logarithms of sums of exponentials, without overflow.", log_sum_exp),
      {.name = "ArgMax",
       .doc = "The place of the first, or last, largest element along `axis`.",
       .arguments = "axis keepdims select_last_index",
       .lower = arg_extremum<false>},
      {.name = "ArgMin",
       .doc = "The place of the first, or last, smallest element along `axis`.",
       .arguments = "axis keepdims select_last_index",
       .lower = arg_extremum<true>},
      {.name = "CumSum",
       .doc = "(x, axis): running sums. With `exclusive`, each leaves out its own element.",
       .inputs = 2,
       .arguments = "exclusive reverse",
       .lower = [](Lowering& op) { op.set(emit(kCumSum, op.inputs(), scan_arguments(op))); }},
      {.name = "CumProd",
       .doc = "(x, axis): running products. With `exclusive`, each leaves out its own element.",
       .inputs = 2,
       .arguments = "exclusive reverse",
       .lower = running_product},
      {.name = "Hardmax",
       .doc = "1 at the first largest element along `axis`, and 0 elsewhere.",
       .arguments = "axis",
       .lower = hardmax},
  };
  return kTable;
}

}  // namespace backflow::onnx
