// Caffe2's operators on segments of rows, given by their lengths or by an id for each row.
#include "ops/bags.h"
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/searching.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

Value scale_rows(Value x, Value factors) { return x * emit(kAlign, {factors, shape_of(x)}, {{"axis", 0}}); }

// The mean of an empty bag is 0.
Value to_means(Value sums, Value lengths) {
  const Value counts = cast_like(emit(kMax, {lengths, scalar_like(lengths, 1)}), sums);
  return sums / emit(kAlign, {counts, shape_of(sums)}, {{"axis", 0}});
}

void sparse_weighted_sum(Lowering& op) {
  const Value indices = expect_rank(op.input(2), 1, "the indices");
  const Value rows = emit(kGather, {op.input(0), indices});
  op.set(sum_runs(scale_rows(rows, expect_shape(op.input(1), shape_of(indices), "the weights")), op.input(3)));
}

Value largest(Value values, double if_none) {
  return emit(kMax, {emit(kReduceMax, {values}), scalar_like(values, if_none)});
}

// Null if the argument is left out, or -1.
Value stated_count(const Lowering& op, const char* name) {
  const int64_t count = op.args.integer(name, -1);
  if (count < -1) fail("the argument {} is {}, but must not be negative", quote(name), count);
  return count == -1 ? Value() : integers(op.graph, {count});
}

void unsorted_segment_sum(Lowering& op) {
  const Value x = op.input(0);
  const Value ids = expect_shape(op.input(1), dimension(x, 0), "the segment ids");
  Value count = stated_count(op, "num_segments");
  if (!count) {
    const Value last = largest(cast(ids, DType::kInt64), -1);
    count = last + integers(op.graph, {1});
  }
  op.set(emit(kScatterAdd, {x, ids, join({count, dimensions(x, 1)})}));
}

// Where each segment starts among `count` rows: the least of its row numbers.
Value first_rows(Value lengths, Value count) { return -emit(kMaxBags, {-count_to(count), lengths}); }

void pack_segments(Lowering& op) {
  const Value x = op.input(1);
  const Value count = dimension(x, 0);
  const Value starts = unsqueeze(first_rows(op.input(0), count), 1);
  const Value lengths = cast(op.input(0), DType::kInt64);
  const Value stated = stated_count(op, "max_length");
  const Value steps = count_to(stated ? stated : largest(lengths, 0));
  const Value present = less(steps, unsqueeze(lengths, 1));
  // Every place past a segment's end reads one row of padding, put after the others.
  Value padding = scalar_like(x, 0);
  if (op.args.flag("pad_minf")) padding = select(holds_floats(x), scalar_like(x, -kInfinity), padding);
  const Value row_shape = join({integers(op.graph, {1}), dimensions(x, 1)});
  const Value padded = join({x, broadcast(padding, row_shape)});
  op.set(emit(kGather, {padded, select(present, starts + steps, count)}));
  if (op.args.flag("return_presence_mask")) op.set(present, 1);
}

void unpack_segments(Lowering& op) {
  const Value stated = stated_count(op, "max_length");
  const Value any = integers(op.graph, {-1});
  const Value bags = shape_of(expect_rank(op.input(0), 1, "the lengths"));
  const Value packed_shape = join({bags, stated ? stated : any, dimensions(op.input(1), 2)});
  const Value x = expect_shape(op.input(1), packed_shape, "the packed segments");
  const Value width = dimension(x, 1);
  const Value lengths = stated ? emit(kMin, {op.input(0), cast_like(stated, op.input(0))}) : op.input(0);
  const Value present = less(count_to(width), unsqueeze(lengths_up_to(width, lengths), 1));
  const Value rows = reshape(x, join({bags * width, dimensions(x, 2)}));
  op.set(emit(kGather, {rows, emit(kTruePlaces, {present})}));
}

}  // namespace

OperatorTable segment_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "SparseLengthsSum",
       .doc = "(table, indices, lengths): for each length, the sum of the rows that the next so many indices name.",
       .inputs = 3,
       .primitive = &kSumBags},
      {.name = "SparseLengthsMean",
       .doc = "(table, indices, lengths): as SparseLengthsSum, with means. That of no rows is 0.",
       .inputs = 3,
       .lower = [](Lowering& op) { op.set(to_means(emit(kSumBags, op.inputs()), op.input(2))); }},
      {.name = "SparseLengthsWeightedSum",
       .doc = "(table, weights, indices, lengths): as SparseLengthsSum, with a weight for each index.",
       .inputs = 4,
       .arguments = "grad_on_weights",
       .lower = sparse_weighted_sum},
      {.name = "LengthsSum",
       .doc = "(x, lengths): for each length, the sum of the next so many rows.",
       .inputs = 2,
       .lower = [](Lowering& op) { op.set(sum_runs(op.input(0), op.input(1))); }},
      {.name = "LengthsMean",
       .doc = "(x, lengths): as LengthsSum, with means. That of no rows is 0.",
       .inputs = 2,
       .lower = [](Lowering& op) { op.set(to_means(sum_runs(op.input(0), op.input(1)), op.input(1))); }},
      {.name = "LengthsMax",
       .doc = "(x, lengths): as LengthsSum, with maxima. That of no rows is 0.",
       .inputs = 2,
       .primitive = &kMaxBags},
      {.name = "UnsortedSegmentSum",
       .doc = "(x, ids): row i is the sum of the rows of x whose id is i.",
       .inputs = 2,
       .arguments = "num_segments",
       .lower = unsorted_segment_sum},
      {.name = "PackSegments",
       .doc = "(lengths, x) -> (packed, [present]): the segments along a new first axis, padded or cut to one length.",
       .inputs = 2,
       .outputs = {1, 2},
       .arguments = "max_length pad_minf return_presence_mask",
       .lower = pack_segments},
      {.name = "UnpackSegments",
       .doc = "(lengths, packed): undoes PackSegments.",
       .inputs = 2,
       .arguments = "max_length",
       .lower = unpack_segments},
  };
  return kTable;
}

}  // namespace backflow::caffe2
