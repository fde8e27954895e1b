// Caffe2's reductions.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/normalization.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

// In Caffe2 the mean of no elements is 0.
Arguments arguments_of(const Primitive& reduction) {
  return &reduction == &kReduceMean ? Arguments{{"zero_if_empty", 1}} : Arguments();
}

Value along_axes(const Lowering& op, const Primitive& reduction, Value x) {
  Arguments arguments = arguments_of(reduction);
  if (op.args.flag("keepdims", true)) arguments.emplace_back("keep_dims", 1);
  const auto axes = op.args.integers("axes");
  if (axes.empty()) return emit(reduction, {x}, std::move(arguments));
  return emit(reduction, {x, distinct_axes(op.graph, axes)}, std::move(arguments));
}

template <const Primitive& Reduction>
void reduce_axes(Lowering& op) {
  op.set(along_axes(op, Reduction, op.input(0)));
}

void normalize(Lowering& op) {
  const Value x = op.input(0);
  constexpr double kLeastNorm = 1e-12;
  op.set(x / at_least(reduce(kReduceNorm, x, {op.args.integer("axis", -1)}, true), kLeastNorm));
}

Value total(const Lowering& op, Value x) { return op.args.flag("average") ? mean_of_all(x) : emit(kReduceSum, {x}); }

enum class End : uint8_t { kFront, kBack };

// x is seen as a matrix, of which `axis` is reduced. Only the first `lengths` elements of each line count.
Value reduce_prefixes(const Primitive& reduction, Value matrix, int64_t axis, Value given) {
  const Value lengths = expect_shape(as_vector(given), dimension(matrix, 1 - axis), "the lengths");
  const Value extent = dimension(matrix, axis);
  const Value checked = lengths_up_to(extent, lengths);
  const Value places = unsqueeze(count_to(extent), 1 - axis);
  const Value counts = less(places, unsqueeze(checked, axis));
  const bool is_max = &reduction == &kReduceMax;
  const Value neutral = scalar_like(matrix, is_max ? -kInfinity : 0);
  const Value result = reduce(is_max ? kReduceMax : kReduceSum, select(counts, matrix, neutral), {axis});
  if (&reduction != &kReduceMean) return result;
  return result / cast_like(emit(kMax, {checked, scalar_like(checked, 1)}), matrix);
}

template <End Side, const Primitive& Reduction>
void reduce_end(Lowering& op) {
  const Value x = op.input(0);
  const int64_t count = op.args.integer("num_reduce_dim", 1);
  if (count < 0 || count > Shape::kMaxRank) fail(R"("num_reduce_dim" is {}, which is no number of axes)", count);
  if (count == 0 && !op.has_input(1)) return op.set(x);
  if (op.has_input(1)) {
    if (count != 1) fail(R"(with lengths, "num_reduce_dim" must be 1, not {})", count);
    const bool front = Side == End::kFront;
    const Value lines = reduce_prefixes(Reduction, flatten(x, front ? 1 : -1), front ? 0 : 1, op.input(1));
    return op.set(reshape(lines, front ? dimensions(x, 1) : dimensions(x, 0, -1)));
  }
  std::vector<int64_t> axes(count);
  for (int64_t i = 0; i < count; ++i) axes[i] = Side == End::kFront ? i : i - count;
  op.set(emit(Reduction, {x, integers(op.graph, axes)}, arguments_of(Reduction)));
}

template <bool kSmallest>
void arg_extremum(Lowering& op) {
  Arguments arguments{{"axis", op.args.integer("axis", -1)}, {"keep_dims", op.args.flag("keepdims", true)}};
  if (kSmallest) arguments.emplace_back("smallest", 1);
  op.set(emit(kArgMax, {op.input(0)}, std::move(arguments)));
}

constexpr OperatorType over_axes(std::string_view name, std::string_view doc, void (*lower)(Lowering&)) {
  return {.name = name, .doc = doc, .arguments = "axes keepdims", .lower = lower};
}

template <End Side, const Primitive& Reduction>
constexpr OperatorType over_end(std::string_view name) {
  return {.name = name,
          .doc = Side == End::kFront
                     ? "(x, [lengths]): reduces the first `num_reduce_dim` axes, or the first `lengths` of each column."
                     : "(x, [lengths]): reduces the last `num_reduce_dim` axes, or the first `lengths` of each row.",
          .inputs = {1, 2},
          .arguments = "num_reduce_dim",
          .lower = reduce_end<Side, Reduction>};
}

}  // namespace

OperatorTable reduction_operators() {
  static constexpr OperatorType kTable[]{
      over_axes("ReduceSum", "Sums along `axes`, or along all.", reduce_axes<kReduceSum>),
      over_axes("ReduceMean", "Means along `axes`, or along all.", reduce_axes<kReduceMean>),
      over_axes("ReduceMax", "Maxima along `axes`, or along all.", reduce_axes<kReduceMax>),
      over_axes("ReduceMin", "Minima along `axes`, or along all.", reduce_axes<kReduceMin>),
      over_axes("ReduceL2", "Euclidean norms along `axes`, or along all.", reduce_axes<kReduceNorm>),
      over_end<End::kFront, kReduceSum>("ReduceFrontSum"),
      over_end<End::kFront, kReduceMean>("ReduceFrontMean"),
      over_end<End::kFront, kReduceMax>("ReduceFrontMax"),
      over_end<End::kBack, kReduceSum>("ReduceBackSum"),
      over_end<End::kBack, kReduceMean>("ReduceBackMean"),
      over_end<End::kBack, kReduceMax>("ReduceBackMax"),
      {.name = "SumElements",
       .doc = "The sum of all elements or, with `average`, their mean.",
       .arguments = "average",
       .lower = [](Lowering& op) { op.set(total(op, op.input(0))); }},
      {.name = "SumSqrElements",
       .doc = "The sum of all squares or, with `average`, their mean.",
       .arguments = "average",
       .lower = [](Lowering& op) { op.set(total(op, op.input(0) * op.input(0))); }},
      {.name = "Normalize",
       .doc = "Scales each line along `axis` to the Euclidean norm 1.",
       .arguments = "axis",
       .lower = normalize},
      {.name = "ArgMax",
       .doc = "The place of the first largest element along `axis`.",
       .arguments = "axis keepdims",
       .lower = arg_extremum<false>},
      {.name = "ArgMin",
       .doc = "The place of the first smallest element along `axis`.",
       .arguments = "axis keepdims",
       .lower = arg_extremum<true>},
  };
  return kTable;
}

}  // namespace backflow::caffe2
