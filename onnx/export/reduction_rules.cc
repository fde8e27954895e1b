// Rules for reductions, along axes and over bags.
#include <algorithm>
#include <cmath>

#include "onnx/export/rules.h"
#include "ops/bags.h"
#include "ops/settings.h"
#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

// Counted from the front, since ONNX Runtime overlooks the others on an empty tensor.
Wire reduced_axes(const Translation& node) {
  const int rank = node.rank(0);
  if (node.input_count() == 1) return node.build.integers(axes_between(0, rank));
  const Tensor* given = node.value(1);
  if (given == nullptr) return op("Mod", {node.list(1), node.build.integer(std::max(rank, 1))});
  List axes = given->to_vector<int64_t>();
  for (int64_t& axis : axes) axis = checked_axis(axis, rank);
  return node.build.integers(axes);
}

Wire reduced(const Translation& node, std::string_view type, Wire x, bool keep_dims) {
  if (node.rank(0) == 0 || (node.input_count() == 2 && node.shape(1) == Shape{0})) return x;
  Arguments attributes{{"keepdims", keep_dims}};
  if (node.input_count() == 2 && !is_known(node.shape(1))) attributes.emplace_back("noop_with_empty_axes", 1);
  return op(type, {x, reduced_axes(node)}, attributes);
}

Wire reduced(const Translation& node, std::string_view type) {
  return reduced(node, type, node.input(0), ReduceSettings::of(node.args).keep_dims);
}

void extreme(Translation& node) {
  const std::string_view type = node.node.primitive->name;
  if (!is_misordered(node.dtype(0)) && node.dtype(0) != DType::kUint32) return node.set(reduced(node, type));
  // The first answer has the right high half, so what is left over fits into a float64.
  const bool keep_dims = ReduceSettings::of(node.args).keep_dims;
  const Wire x = as_int64(node.input(0));
  const Wire near = reduced(node, type, x, true);
  const Wire beyond = (node.node.is(kReduceMax) ? larger(x, near) : smaller(x, near)) - near;
  const Wire rest = as_int64(reduced(node, type, cast(beyond, DType::kFloat64), true));
  node.set(cast(reduced(node, type, where(is_positive(size_of(x)), near + rest, near), keep_dims), node.dtype(0)));
}

// ONNX leaves the mean of nothing undefined.
void mean(Translation& node) {
  const Wire x = node.input(0);
  if (is_float(x->dtype) && is_known(node.shape(0)) && node.shape(0).size() > 0) {
    return node.set(reduced(node, "ReduceMean"));
  }
  const Wire sum = reduced(node, "ReduceSum");
  const Wire count = size_of(x) / at_least(size_of(sum), 1);
  const bool zero_if_empty = ReduceSettings::of(node.args).zero_if_empty || !is_float(x->dtype);
  node.set(sum / cast(zero_if_empty ? at_least(count, 1) : count, x->dtype));
}

// With free sizes, only the run tells which axes were broadcast. A new first axis keeps their list from being empty.
void sum_to_shape(Translation& node) {
  const Wire x = node.input(0);
  const Shape& given = node.shape(0);
  const Shape& target = node.output().shape;
  const int lead = given.rank() - target.rank();
  if (!is_known(target)) {
    const Wire kept = concat({node.build.integers(List(lead + 1, 1)), node.list(1)});
    const Wire axes = as_vector(op("NonZero", {equal(kept, 1)}));
    return node.set(reshape(op("ReduceSum", {unsqueeze(x, {0}), axes}), node.list(1)));
  }
  List inner;
  for (int axis = 0; axis < target.rank(); ++axis) {
    if (target[axis] == 1 && given[lead + axis] != 1) inner.push_back(axis);
  }
  node.set(reduce("ReduceSum", reduce("ReduceSum", x, axes_between(0, lead)), inner, true));
}

void best_place(Translation& node) {
  const auto [axis, keep_dims, smallest, last] = ArgMaxSettings::of(node.args);
  const Arguments attributes{
      {"axis", checked_axis(axis, node.rank(0))}, {"keepdims", keep_dims}, {"select_last_index", last}};
  node.set(op(smallest ? "ArgMin" : "ArgMax", {node.input(0)}, attributes));
}

// The offset of each element of a tensor of the shape `whole` in one of the shape `part`, which broadcasts to it.
Wire offsets_in(Wire part, Wire whole) {
  return expand(reshape(count_to(reduce("ReduceProd", part, {0})), part), whole);
}

// As the reference kernel does it: a running product from each end, with a coefficient for each set of directions.
// Each product is a column of a matrix, and the columns from the far end are put beside the others.
void product_of_others(Translation& node) {
  if (node.rank(0) == 0) return node.set(number(node.input(0), node.input_count() == 2 ? 1 : 0));
  Builder& build = node.build;
  const size_t directions = node.input_count() - 2;
  const size_t sets = size_t{1} << directions;
  const Wire whole = shape_of(node.input(0));
  const Wire given = node.list(directions + 1);
  const Wire kept = slice(concat({build.integers(List(node.rank(0), 1)), given}), -node.rank(0), kLastPlace);
  const Wire across = where(equal(kept, 1), whole, 1);
  const Wire columns = reduce("ReduceProd", kept, {0}, true);
  const Wire rows = reduce("ReduceProd", across, {0}, true);
  const Wire places = offsets_in(across, whole) * as_scalar(columns) + offsets_in(kept, whole);
  const Wire upwards = as_scalar(rows) - 1 - count_to(as_scalar(rows));

  Wires factors;
  for (size_t k = 0; k <= directions; ++k) {
    const Wire line = as_vector(node.input(k));
    const Wire matrix = reshape(scatter(line, as_vector(places), line, 0, "none"), concat({rows, columns}));
    factors.push_back(concat({matrix, gather(matrix, upwards)}, 1));
  }
  Wires start(sets, filled(node.dtype(0), columns * 2));
  start[0] = filled(node.dtype(0), columns * 2, 1);
  const Wires runs = build.loop(as_scalar(rows), {}, start, [&](Wire row, const Wires& before) {
    Builder::Trip trip{.scanned = before};
    for (size_t set = 0; set < sets; ++set) {
      Wire product = before[set] * gather(factors[0], row);
      for (size_t k = 0; k < directions; ++k) {
        if ((set >> k & 1) != 0) product = product + before[set ^ (size_t{1} << k)] * gather(factors[k + 1], row);
      }
      trip.carries.push_back(product);
    }
    return trip;
  });
  const auto half = [&](size_t set, double side) {
    return slice(reshape(runs[sets + set], shape_of(factors[0])), columns * side, columns * (side + 1), 1);
  };
  Wire total;
  for (size_t set = 0; set < sets; ++set) {
    const Wire term = half(set, 0) * gather(half(sets - 1 - set, 1), upwards);
    total = total ? total + term : term;
  }
  node.set(gather(as_vector(total), places));
}

// For each of `count` entries, a vector of one number, the bag that it lies in: how many bags end at or before it.
Wire bag_of_each(Wire lengths, Wire count) {
  const Wire ends = running_sum(as_int64(lengths));
  const Wire marks = scatter(filled(DType::kInt64, count + 1), ends, filled(DType::kInt64, shape_of(ends), 1), 0);
  return slice(running_sum(marks), 0, -1);
}

Wire one_row_per_bag(Wire table, Wire lengths) { return concat({shape_of(lengths), dimensions(table, 1)}); }

void sum_bags(Translation& node) {
  const Wire indices = as_int64(node.input(1));
  const Wire bags = bag_of_each(node.input(2), shape_of(indices));
  const Wire shape = one_row_per_bag(node.input(0), node.input(2));
  node.set(scatter_slices(gather(node.input(0), indices), bags, shape, node.rank(0)));
}

void scatter_bags(Translation& node) {
  const Wire rows = gather(node.input(0), bag_of_each(node.input(2), shape_of(node.input(1))));
  node.set(scatter_slices(rows, node.input(1), node.list(3), node.rank(0)));
}

void max_bags(Translation& node) {
  const Wire x = node.input(0);
  const Wire lengths = node.input(1);
  const Wire bags = bag_of_each(lengths, dimensions(x, 0, 1));
  const double lowest = x->dtype == DType::kBool ? 0 : -HUGE_VAL;
  const Wire best = scatter_slices(x, bags, one_row_per_bag(x, lengths), node.rank(0), 0, "max", lowest);
  node.set(where(unsqueeze(is_positive(lengths), axes_between(1, node.rank(0))), best, 0));
}

constexpr RuleRow kReductionRules[]{
    {kReduceSum, [](Translation& node) { node.set(reduced(node, "ReduceSum")); }},
    {kReduceMax, extreme},
    {kReduceMin, extreme},
    {kReduceProd, [](Translation& node) { node.set(reduced(node, "ReduceProd")); }},
    {kReduceMean, mean},
    {kSumTo, sum_to_shape},
    {kArgMax, best_place},
    {kProductOfOthers, product_of_others},
    {kSumBags, sum_bags},
    {kScatterBags, scatter_bags},
    {kMaxBags, max_bags},
};

}  // namespace

RuleTable reduction_rules() { return kReductionRules; }

}  // namespace backflow::onnx_export
