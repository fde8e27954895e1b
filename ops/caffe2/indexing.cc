// Caffe2's operators that pick elements by index, mask or rank.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/searching.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

// The axes before `axis` are shared: each of their entries has indices of its own.
Value gather_matching_outer(Value table, Value indices, int64_t axis, const Arguments& along_axis_one) {
  if (axis == 0 || axis >= Shape::kMaxRank) fail(R"("match_outer" cannot gather along axis {})", axis);
  Graph& graph = table.graph();
  const auto size = [](Value dims) { return emit(kReduceProd, {dims}, {{"keep_dims", 1}}); };
  const Value outer = dimensions(table, 0, axis);
  const Value own = emit(kSlice, {shape_of(indices), shape_of(outer), integers(graph, {kToEnd})});
  const Value shared = expect_shape(indices, join({outer, own}), "the indices");
  const Value places = reshape(shared, join({size(outer), size(own), integers(graph, {1})}));
  const Value rest = dimensions(table, axis == -1 ? kToEnd : axis + 1);
  const Value width = size(rest);
  const Value blocks = reshape(table, join({size(outer), dimension(table, axis), width}));
  const Value picked = emit(kGatherElements, {blocks, broadcast(places, width)}, along_axis_one);
  return reshape(picked, join({shape_of(indices), rest}));
}

void gather_along(Lowering& op, int64_t axis, bool wrap) {
  const bool match_outer = op.args.flag("match_outer");
  Arguments arguments;
  if (axis != 0) arguments.emplace_back("axis", match_outer ? 1 : axis);
  if (wrap) arguments.emplace_back("wrap", 1);
  op.set(match_outer ? gather_matching_outer(op.input(0), op.input(1), axis, arguments)
                     : emit(kGather, op.inputs(), arguments));
}

void gather_slices(Lowering& op) {
  const int64_t axis = op.args.integer("axis", 0);
  gather_along(op, axis, op.args.flag("wrap_indices", axis == 0));
}

void boolean_mask(Lowering& op) {
  const Value places = emit(kTruePlaces, {expect_shape(op.input(1), dimension(op.input(0), 0), "the mask")});
  op.set(emit(kGather, {op.input(0), places}));
  op.set(places, 1);
}

void one_hot(Lowering& op) {
  const Value places = unsqueeze(expect_rank(op.input(0), 1, "the indices"), 1);
  const Value ones = broadcast(constant(op.graph, Tensor::scalar(1.0F)), shape_of(places));
  const Value size = as_count(op.input(1));
  op.set(emit(kScatterAddElements, {ones, places, join({dimension(places, 0), size})}, {{"axis", 1}}));
}

// As in Caffe2, an axis with fewer than k elements is made up with zeros, whose places are -1.
void top_k(Lowering& op) {
  const Value x = op.input(0);
  const int64_t axis = op.args.integer("axis", -1);
  const Arguments along{{"axis", axis}};
  const Value zero = integers(op.graph, {0});
  const bool fed = op.has_input(1) && op.args.integer("k", -1) == -1;
  const Value given = fed ? as_count(op.input(1)) : integers(op.graph, {op.args.integer("k")});
  const Value k = require(given, less(zero, given), "k must be at least 1");
  const Value found = emit(kMin, {k, dimension(x, axis)});
  const Value places = emit(kTopPlaces, {x, found}, along);

  const Value shape = shape_of(x);
  const Value axes = count_to(shape_of(shape));
  const Value at_axis = equal(axes, emit(kGather, {axes, integers(op.graph, {axis})}, {{"wrap", 1}}));
  const Value missing = select(at_axis, k - found, shape);
  const auto made_up = [&](Value part, double filler) {
    return join({part, broadcast(scalar_like(part, filler), missing)}, axis);
  };
  op.set(made_up(emit(kGatherElements, {x, places}, along), 0));
  op.set(made_up(places, -1), 1);
  if (!op.has_output(2)) return;
  const Value offsets = reshape(count_to(emit(kReduceProd, {shape})), shape);
  op.set(as_vector(made_up(emit(kGatherElements, {offsets, places}, along), -1)), 2);
}

}  // namespace

OperatorTable indexing_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Gather",
       .doc = "(table, indices): the slices along `axis` at those places. With `match_outer`, the indices share the "
              "table's axes before it.",
       .inputs = 2,
       .arguments = "axis match_outer wrap_indices dense_gradient",
       .lower = gather_slices},
      {.name = "BatchGather",
       .doc = "(table, indices): Gather along axis 1.",
       .inputs = 2,
       .arguments = "match_outer",
       .lower = [](Lowering& op) { gather_along(op, 1, false); }},
      {.name = "BooleanMask",
       .doc = "(x, mask) -> (rows, [their places]): the rows of x where the mask is true.",
       .inputs = 2,
       .outputs = {1, 2},
       .lower = boolean_mask},
      {.name = "OneHot",
       .doc = "(indices, size): a float row of that size for each index, with 1 at the index and 0 elsewhere.",
       .inputs = 2,
       .lower = one_hot},
      {.name = "TopK",
       .doc = "(x, [k]) -> (values, [places, [offsets in x]]): the `k` largest elements along `axis`, largest first.",
       .inputs = {1, 2},
       .outputs = {1, 3},
       .arguments = "k axis",
       .lower = top_k},
  };
  return kTable;
}

}  // namespace backflow::caffe2
