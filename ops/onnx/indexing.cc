// ONNX's operators that read, write and search by index.
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"
#include "ops/searching.h"

namespace backflow::onnx {
namespace {

Arguments wrapping_along(int64_t axis) { return {{"axis", axis}, {"wrap", 1}}; }

template <const Primitive& Gather>
void gather_along(Lowering& op) {
  op.set(emit(Gather, op.inputs(), wrapping_along(op.args.integer("axis", 0))));
}

Value column(Value x) { return unsqueeze(as_vector(x), 1); }

// The last axis of `indices` holds coordinates along the axes of x from `first` on. They name slices of x.
struct Coordinates {
  Coordinates(Value x, Value indices, int64_t first) {
    Graph& graph = x.graph();
    const Value start = integers(graph, {first});
    const Value asked = start + extent(indices, -1);
    const Value stop = require(asked, less_equal(asked, rank_of(x)), "the indices have too many coordinates");
    const Value dims = gather(shape_of(x), count_from(start, stop));
    const Value zero = number(graph, 0);
    const Value given = cast(indices, DType::kInt64);
    const Value wrapped = floored_remainder(given, emit(kMax, {dims, number(graph, 1)}));
    const Value fits = emit(kAnd, {less(given, dims), less_equal(zero - dims, given)});
    places = reduce(kReduceSum, require(wrapped, fits, "an index is out of range") * strides_of(dims), {-1});
    count = product_of(dims);
    slice = emit(kSlice, {shape_of(x), stop, integers(graph, {kToEnd})});
  }

  Value places;  // among the slices
  Value count;   // of the slices
  Value slice;   // the shape of each
};

void gather_nd(Lowering& op) {
  const Value x = op.input(0);
  const int64_t batch_rank = op.args.integer("batch_dims", 0);
  if (batch_rank < 0 || batch_rank > 8) fail("\"batch_dims\" cannot be {}", batch_rank);
  auto [places, count, slice] = Coordinates(x, op.input(1), batch_rank);
  if (batch_rank > 0) {
    const Value batch = dimensions(x, 0, batch_rank);
    const Value inner_axes = count_from(number(op.graph, batch_rank), rank_of(places));
    const Value starts = emit(kUnsqueeze, {reshape(count_to(product_of(batch)) * count, batch), inner_axes});
    const Value is_alike = equal(batch, dimensions(places, 0, batch_rank));
    places = require(places, is_alike, "the data and the indices must have the same batch dimensions") + starts;
    count = count * product_of(batch);
  }
  op.set(gather(reshape(x, join({count, slice})), places));
}

// The rows that meet in one place go to different layers of a stack of ones. The product down the stack then has exact
// derivatives, also where factors are 0.
Value scatter_product(Value table, Value rows, Value places) {
  Graph& graph = table.graph();
  const Value height = extent(table, 0);
  const Value count = shape_of(places);
  const Value order = emit(kTopPlaces, {places, count}, {{"smallest", 1}});
  const Value ranks = column(emit(kScatterAdd, {count_to(count), order, count}));
  const Value firsts = scatter(column(broadcast(count, height)), ranks, places, "min");
  const Value layers = as_vector(ranks - gather(firsts, places));
  const Value depth = plus(reduce(kReduceMax, join({layers, integers(graph, {0})}), {0}, true), 1);
  const Value ones = broadcast(scalar_like(rows, 1), join({depth * height, extent(table, 1)}));
  const Value stack = reshape(scatter(ones, rows, layers * height + places), join({depth, shape_of(table)}));
  return table * reduce(kReduceProd, stack, {0});
}

enum Reduction : uint8_t { kNone, kAddition, kProduct, kLargest, kSmallest };

Reduction reduction_of(const Lowering& op) {
  return Reduction(choice(op.args, "reduction", {"none", "add", "mul", "max", "min"}));
}

Value scatter_rows(Value table, Value rows, Value places, Reduction reduction) {
  if (reduction == kAddition) return emit(kSum, {table, emit(kScatterAdd, {rows, places, shape_of(table)})});
  if (reduction == kProduct) return scatter_product(table, rows, places);
  return scatter(table, rows, places, reduction == kNone ? "last" : reduction == kLargest ? "max" : "min");
}

Value scatter_along(Value x, Value indices, Value updates, int64_t axis, Reduction reduction) {
  if (reduction == kAddition) {
    return emit(kSum, {x, emit(kScatterAddElements, {updates, indices, shape_of(x)}, wrapping_along(axis))});
  }
  const Value places = as_vector(emit(kElementOffsets, {indices, shape_of(x)}, wrapping_along(axis)));
  const Value rows = column(expect_shape(updates, shape_of(indices), "the updates"));
  return reshape(scatter_rows(column(x), rows, places, reduction), shape_of(x));
}

void scatter_elements(Lowering& op) {
  op.set(scatter_along(op.input(0), op.input(1), op.input(2), op.args.integer("axis", 0), reduction_of(op)));
}

void scatter_nd(Lowering& op) {
  const Value x = op.input(0);
  const auto [places, count, slice] = Coordinates(x, op.input(1), 0);
  const Value updates = expect_shape(op.input(2), join({shape_of(places), slice}), "the updates");
  const Value width = product_of(slice);
  const Value table = reshape(x, join({count, width}));
  const Value list = as_vector(places);
  const Value rows = reshape(updates, join({shape_of(list), width}));
  op.set(reshape(scatter_rows(table, rows, list, reduction_of(op)), shape_of(x)));
}

void tensor_scatter(Lowering& op) {
  const Value cache = op.input(0);
  const Value update = op.input(1);
  const int64_t axis = op.args.integer("axis", -2);
  const Value axes = count_to(rank_of(cache));
  const Value time = emit(kGather, {axes, number(op.graph, axis)}, wrapping_along(0));
  const Value is_time = equal(axes, require(time, less(number(op.graph, 0), time), "the axis must follow the batch"));
  const Value checked = expect_shape(update, select(is_time, number(op.graph, -1), shape_of(cache)), "the update");
  Value places = positions(update, axis);
  if (op.has_input(2)) {
    places = places + along(expect_shape(op.input(2), extent(cache, 0), "the write indices"), update, 0);
  }
  places = choice(op.args, "mode", {"linear", "circular"}) == 1
               ? floored_remainder(places, extent(cache, axis))
               : require(places, less_equal(number(op.graph, 0), places), "a write index is negative");
  op.set(scatter_along(cache, broadcast(places, shape_of(update)), checked, axis, kNone));
}

void reverse_sequence(Lowering& op) {
  const Value x = op.input(0);
  const int64_t time = op.args.integer("time_axis", 0);
  const int64_t batch = op.args.integer("batch_axis", 1);
  if ((time != 0 && time != 1) || batch != 1 - time) fail("of the time axis and the batch axis, one is 0 and one is 1");
  const Value given = expect_shape(cast(op.input(1), DType::kInt64), extent(x, batch), "the lengths");
  const Value fits = equal(given, clamp(given, number(op.graph, 0), extent(x, time)));
  const Value lengths = along(require(given, fits, "each length must be from 0 to the number of steps"), x, batch);
  const Value steps = positions(x, time);
  const Value is_inside = less(steps, lengths);
  const Value sources = select(is_inside, plus(lengths - steps, -1), steps);
  op.set(emit(kGatherElements, {x, broadcast(sources, shape_of(x))}, {{"axis", time}}));
}

void top_k(Lowering& op) {
  const int64_t axis = op.args.integer("axis", -1);
  const Arguments arguments{{"axis", axis}, {"smallest", !op.args.flag("largest", true)}};
  const Value places = emit(kTopPlaces, {op.input(0), required_list(op, 1, "k", 10)}, arguments);
  op.set(emit(kGatherElements, {op.input(0), places}, {{"axis", axis}}));
  op.set(places, 1);
}

void non_zero(Lowering& op) {
  const Value shape = shape_of(op.input(0));
  const Value dims = emit(kMax, {shape, number(op.graph, 1)});  // ONNX Runtime refuses even an unused divisor of 0.
  const Value places = emit(kTruePlaces, {cast(op.input(0), DType::kBool)});
  const Value steps = places / unsqueeze(strides_of(dims), 1);
  op.set(emit(kMod, {steps, unsqueeze(dims, 1)}));
}

void compress(Lowering& op) {
  const Value x = op.args.has("axis") ? op.input(0) : as_vector(op.input(0));
  op.set(gather(x, emit(kTruePlaces, {expect_rank(op.input(1), 1, "the condition")}), op.args.integer("axis", 0)));
}

// A matrix with one row for each slice of x along the axis.
Value slices_as_rows(Value x, int64_t axis) {
  const Value length = extent(x, axis);
  const Value outer = product_of(dimensions(x, 0, axis));
  const Value inner = product_of(dimensions(x, axis == -1 || axis == kToEnd ? kToEnd : axis + 1));
  return flatten(transpose(reshape(x, join({outer, length, inner})), {1, 0, 2}), 1);
}

void unique(Lowering& op) {
  const Value x = op.args.has("axis") ? op.input(0) : as_vector(op.input(0));
  const int64_t axis = op.args.integer("axis", 0);
  Value groups = emit(kRankRows, {slices_as_rows(x, axis)});
  const Value length = shape_of(groups);
  const Value count = plus(reduce(kReduceMax, join({groups, integers(op.graph, {-1})}), {0}, true), 1);
  Value firsts = as_vector(scatter(column(broadcast(length, count)), column(count_to(length)), groups, "min"));
  if (!op.args.flag("sorted", true)) {
    const Value order = emit(kTopPlaces, {firsts, count}, {{"smallest", 1}});
    groups = gather(emit(kScatterAdd, {count_to(count), order, count}), groups);
    firsts = gather(firsts, order);
  }
  op.set(gather(x, firsts, axis));
  op.set(firsts, 1);
  op.set(groups, 2);
  op.set(emit(kScatterAdd, {broadcast(number(op.graph, 1), length), groups, count}), 3);
}

}  // namespace

OperatorTable indexing_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Gather",
       .doc = "(x, indices): the slices along `axis` at those places.",
       .inputs = 2,
       .arguments = "axis",
       .lower = gather_along<kGather>},
      {.name = "GatherElements",
       .doc = "(x, indices): for each index, the element at the index's own place, but at that index along `axis`.",
       .inputs = 2,
       .arguments = "axis",
       .lower = gather_along<kGatherElements>},
      {.name = "GatherND",
       .doc = "(x, indices): the slices whose coordinates are in the last axis of the indices.",
       .inputs = 2,
       .arguments = "batch_dims",
       .lower = gather_nd},
      {.name = "Scatter",
       .doc = "The old name of ScatterElements.",
       .inputs = 3,
       .arguments = "axis",
       .lower = scatter_elements},
      {.name = "ScatterElements",
       .doc = "(x, indices, updates): writes where GatherElements reads. Without a `reduction`, the last write wins.",
       .inputs = 3,
       .arguments = "axis reduction",
       .lower = scatter_elements},
      {.name = "ScatterND",
       .doc = "(x, indices, updates): writes where GatherND reads. Without a `reduction`, the last write wins.",
       .inputs = 3,
       .arguments = "reduction",
       .lower = scatter_nd},
      {.name = "TensorScatter",
       .doc = "(cache, update, [starts]): writes each example's update into its cache, from its start along `axis` on.",
       .inputs = {2, 3},
       .arguments = "axis mode",
       .lower = tensor_scatter},
      {.name = "ReverseSequence",
       .doc = "(x, lengths): reverses the first so many steps of each sequence.",
       .inputs = 2,
       .arguments = "batch_axis time_axis",
       .lower = reverse_sequence},
      {.name = "TopK",
       .doc = "(x, k): the k `largest` or smallest elements along `axis`, always sorted, and their places.",
       .inputs = {1, 2},
       .outputs = {1, 2},
       .arguments = "axis k largest sorted",
       .lower = top_k},
      {.name = "NonZero", .doc = "The coordinates of the elements that are not 0, as columns.", .lower = non_zero},
      {.name = "Compress",
       .doc = "(x, condition): the slices along `axis`, or else the elements, for which the condition holds.",
       .inputs = 2,
       .arguments = "axis",
       .lower = compress},
      {.name = "Unique",
       .doc = "The distinct elements or slices, where each first occurs, which of them each one is, and their counts.",
       .outputs = {1, 4},
       .arguments = "axis sorted",
       .lower = unique},
  };
  return kTable;
}

}  // namespace backflow::onnx
