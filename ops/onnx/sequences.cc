// Sequences, which are tapes, and optional values, which are absent when they are empty.
#include "ops/sequences.h"

#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

// How many elements follow the position. Between elements, there is one position more.
Value elements_after(Value sequence, Value given, bool is_between) {
  Graph& graph = sequence.graph();
  const Value zero = number(graph, 0);
  const Value length = emit(kTapeLength, {sequence});
  const Value position = cast(as_scalar(given), DType::kInt64);
  const Value index = select(less(position, zero), position + length, position);
  const Value after = is_between ? length - index : length - index - number(graph, 1);
  const Value is_inside = emit(kAnd, {emit(kLessEqual, {zero, index}), emit(kLessEqual, {zero, after})});
  return require(after, is_inside, "the position is outside the sequence");
}

const Values& pop(Value sequence) { return sequence.graph().add(kPop, {sequence}, {}, 2).outputs; }

void construct(Lowering& op) {
  Value sequence = op.graph.add(kNewTape, {}).output();
  for (const Value element : op.inputs()) sequence = emit(kPush, {sequence, element});
  op.set(sequence);
}

void element_at(Lowering& op) {
  op.set(pop(emit(kTapeCut, {op.input(0), elements_after(op.input(0), op.input(1), false)}))[1]);
}

void insert(Lowering& op) {
  if (!op.has_input(2)) return op.set(emit(kPush, {op.input(0), op.input(1)}));
  const Value count = elements_after(op.input(0), op.input(2), true);
  const Values& parts = op.graph.add(kTapeCut, {op.input(0), count}, {}, 2).outputs;
  op.set(emit(kTapeSplice, {emit(kPush, {parts[0], op.input(1)}), parts[1], count}));
}

void erase(Lowering& op) {
  const Value count = elements_after(op.input(0), op.has_input(1) ? op.input(1) : number(op.graph, -1), false);
  const Values& parts = op.graph.add(kTapeCut, {op.input(0), count}, {}, 2).outputs;
  op.set(emit(kTapeSplice, {pop(parts[0])[0], parts[1], count}));
}

// A vector gives the sizes. A scalar gives the size of every part but the last, which takes what is left.
Value part_sizes(Value split, Value length) {
  Graph& graph = split.graph();
  const Value one = number(graph, 1);
  const Value given = cast(as_vector(split), DType::kInt64);
  const Value is_scalar = equal(shape_of(shape_of(split)), number(graph, 0));
  const Value step = emit(kMax, {emit(kReduceSum, {given}), one});
  const Value count = select(is_scalar, (length + step - one) / step, shape_of(given));
  const Value left = length - count_to(as_scalar(count)) * step;
  return select(is_scalar, emit(kMin, {given, left}), given);
}

// PyTorch writes `unbind` as a scalar split of 1 without keepdims, and ONNX Runtime then drops the axis.
Value unbinding_sizes(Value split, Value length) {
  const Value given = cast(split, DType::kInt64);
  const Value is_scalar = as_scalar(equal(rank_of(given), scalar_like(given, 0)));
  const Value fits = emit(kOr, {emit(kNot, {is_scalar}), equal(given, scalar_like(given, 1))});
  return require(select(is_scalar, as_scalar(length), given), fits, "without keepdims, a scalar split must be 1");
}

void split_to_sequence(Lowering& op) {
  const int64_t axis = op.args.integer("axis", 0);
  const Value length = dimension(op.input(0), axis);
  const bool keeps_axis = op.args.flag("keepdims", true);
  Value sizes;
  if (!op.has_input(1)) {
    sizes = keeps_axis ? broadcast(number(op.graph, 1), length) : as_scalar(length);
  } else {
    sizes = keeps_axis ? part_sizes(op.input(1), length) : unbinding_sizes(op.input(1), length);
  }
  op.set(emit(kTapeSplit, {op.input(0), sizes}, {{"axis", axis}}));
}

void concatenate(Lowering& op) {
  const Arguments axis{{"axis", op.args.integer("axis")}};
  const Value sequence = op.input(0);
  const Value sizes = op.args.flag("new_axis") ? emit(kTapeLength, {sequence}) : emit(kTapeExtents, {sequence}, axis);
  op.set(emit(kTapeJoin, {sequence, sizes}, axis));
}

void has_element(Lowering& op) {
  Value count = number(op.graph, 0);
  if (op.has_input(0)) count = emit(kSum, {count, cast(scalar_like(op.input(0), 1), DType::kInt64)});
  op.set(cast(count, DType::kBool));
}

}  // namespace

OperatorTable sequence_operators() {
  static constexpr OperatorType kTable[] = {
      {"SequenceEmpty", "A sequence with no elements.", 0, 1, "dtype", construct},
      {"SequenceConstruct", "A sequence of the inputs.", {1, kMany}, 1, "", construct},
      {"SequenceLength", "How many elements a sequence has.", 1, 1, "",
       [](Lowering& op) { op.set(emit(kTapeLength, op.inputs())); }},
      {"SequenceAt", "(sequence, position): one element. A negative position counts from the end.", 2, 1, "",
       element_at},
      {"SequenceInsert", "(sequence, x, [position]): with x at the position, or at the end.", {2, 3}, 1, "", insert},
      {"SequenceErase", "(sequence, [position]): without that element, or the last.", {1, 2}, 1, "", erase},
      {"SplitToSequence", "(x, [split]): the parts of x along `axis`.", {1, 2}, 1, "axis keepdims", split_to_sequence},
      {"ConcatFromSequence", "Joins the elements along `axis`, or a new one.", 1, 1, "axis new_axis", concatenate},
      {"Optional",
       "An optional value, which is empty without an input.",
       {0, 1},
       1,
       "type",
       [](Lowering& op) { op.set(op.has_input(0) ? op.input(0) : op.graph.add(kAbsent, {}).output()); }},
      {"OptionalHasElement", "Whether an optional tensor is there.", {0, 1}, 1, "", has_element},
      {"OptionalGetElement", "The content of an optional value.", 1, 1, "", [](Lowering& op) { op.set(op.input(0)); }},
  };
  return kTable;
}

}  // namespace backflow::onnx
