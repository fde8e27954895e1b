// Primitives that move elements, in scalar code. Where the places are known, they only rename registers.
#include <algorithm>
#include <numeric>

#include "exec/small/rules.h"
#include "ops/fitting.h"
#include "ops/placing.h"
#include "ops/primitives.h"
#include "ops/settings.h"
#include "ops/slice.h"
#include "ops/type_rules.h"
#include "passes/adding_scatters.h"

namespace backflow::small {
namespace {

using scalar::Op;
using scalar::Relation;

void lower_require(Lowering& lower, const Node& node) {
  for (const Reg condition : lower.elements(node.inputs[1])) lower.require(condition, node, 1);
  lower_alias(lower, node);
}

// Whether an input holds elements that the node moves. The others say where to.
bool is_moved(const Node& node, size_t input) {
  return input == 0 || node.is(kConcat) || (node.is(kPad) && input == 2);
}

// The reference kernel moves the numbers of the registers, and so shows where each goes. It fills gaps with 0.
void lower_rearrangement(Lowering& lower, const Node& node) {
  Regs sources{lower.code.number(scalar::kind_of(lower.type(node.output()).dtype), 0)};
  std::vector<Blob> inputs, outputs(node.outputs.size());
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Type& type = lower.type(node.inputs[i]);
    Tensor operand = is_moved(node, i) ? Tensor::uninitialized(DType::kInt64, type.shape) : *type.value;
    if (is_moved(node, i)) {
      std::iota(operand.mutable_data<int64_t>(), operand.mutable_data<int64_t>() + operand.size(), std::ssize(sources));
      sources.insert(sources.end(), lower.elements(node.inputs[i]).begin(), lower.elements(node.inputs[i]).end());
    }
    inputs.emplace_back(std::move(operand));
  }
  Evaluator().evaluate(node, inputs, outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Regs elements;
    for (const int64_t source : outputs[i].tensor().values<int64_t>()) elements.push_back(sources[source]);
    lower.set(node.outputs[i], std::move(elements));
  }
}

// Where an element of a table lies: so many elements after a register's, which is none if the place is known.
struct Place {
  Reg varying;
  int64_t fixed;
};

// One for each index, checked, and counted in elements of the table.
std::vector<Place> index_places(Lowering& lower, const Node& node, size_t input, int64_t length, int64_t stride,
                                bool wrap) {
  scalar::Builder& code = lower.code;
  std::vector<Place> places;
  for (const Reg given : lower.elements(node.inputs[input])) {
    const Reg from_end = code.apply(Op::kAdd, given, code.integer(length));
    const Reg index = wrap ? code.select(code.test(Relation::kLess, given, code.integer(0)), from_end, given) : given;
    lower.require(code.test(Relation::kLessUnsigned, index, code.integer(length)), node, input, given);
    const std::optional<scalar::Cell> known = code.bits(index);
    if (known && *known < scalar::Cell(length)) {
      places.push_back({kNone, static_cast<int64_t>(*known) * stride});
    } else {
      places.push_back({code.apply(Op::kMul, index, code.integer(stride)), 0});
    }
  }
  return places;
}

Strided box_in(const Shape& table, const Lowering& lower, const Node& node, size_t first_bound) {
  SliceBounds bounds{};
  for (size_t i = first_bound; i < node.inputs.size(); ++i)
    bounds[i - first_bound] = &*lower.type(node.inputs[i]).value;
  return slice_of(table, bounds);
}

// The places in `table` of what `reader` (Gather, GatherElements or Slice) gives. `input` is the node's first index.
std::vector<Place> places_in(const Shape& table, const Primitive& reader, Lowering& lower, const Node& node,
                             size_t input) {
  std::vector<Place> places;
  if (&reader == &kSlice) {
    for_each_offset(box_in(table, lower, node, input), [&](int64_t offset) { places.push_back({kNone, offset}); });
    return places;
  }
  const auto settings = IndexSettings::of(node.args());
  const int axis = checked_axis(settings.axis, table.rank());
  const Around dims(table, axis);
  const std::vector<Place> rows = index_places(lower, node, input, dims.length, dims.inner, settings.wrap);
  if (&reader == &kGatherElements) {
    Strided part(table);
    part.shape = lower.type(node.inputs[input]).shape;
    part.strides[axis] = 0;
    for_each_offset(part, [&](int64_t offset) {
      places.push_back({rows[places.size()].varying, rows[places.size()].fixed + offset});
    });
    return places;
  }
  for (int64_t outer = 0; outer < dims.outer && !rows.empty() && dims.inner > 0; ++outer) {
    for (const Place& row : rows) {
      for (int64_t i = 0; i < dims.inner; ++i)
        places.push_back({row.varying, row.fixed + outer * dims.length * dims.inner + i});
    }
  }
  return places;
}

// A tensor whose elements are read or changed one by one: in registers if all places are known, and else in memory.
class Table {
 public:
  Table(Lowering& lower, Held held, Form form, const std::vector<Place>& places)
      : lower_(lower), code_(lower.code), held_(std::move(held)), form_(form) {
    is_in_memory_ = form.is_array() || std::ranges::any_of(places, [](Place place) { return place.varying != kNone; });
  }

  // Afterwards nothing else shares its memory, and it holds zeros if it was absent.
  void prepare_to_write(bool may_be_absent) {
    const Reg present = may_be_absent ? lower_.is_there(held_) : lower_.there();
    const Reg zero = code_.number(scalar::kind_of(form_.dtype), 0);
    for (Reg& element : held_.elements) element = code_.select(present, element, zero);
    held_.state = present;
    held_.may_be_unset = false;
    if (!lower_.claim(held_)) {
      const Reg buffer = is_in_memory_ ? lower_.new_buffer(form_) : kNone;
      if (is_in_memory_) lower_.store(held_, form_, buffer, 0);
      held_.address = buffer;
    }
    if (form_.is_array())
      lower_.when(code_.negation(present), [&] { code_.copy(held_.address, kNone, form_.bytes()); });
  }

  Reg read(Place place) {
    if (!is_in_memory_) return held_.elements[place.fixed];
    const auto [base, offset] = locate(place);
    return code_.load(form_.dtype, base, offset);
  }

  void write(Place place, Reg value) {
    if (!is_in_memory_) return void(held_.elements[place.fixed] = value);
    const auto [base, offset] = locate(place);
    code_.store(form_.dtype, base, offset, value);
  }

  void add(const std::vector<Place>& places, const Regs& terms) {
    for (size_t i = 0; i < places.size(); ++i)
      write(places[i], code_.narrow(form_.dtype, code_.apply(Op::kAdd, read(places[i]), terms[i])));
  }

  Reg address(Place place) {
    const auto [base, offset] = locate(place);
    return code_.apply(Op::kAdd, base, code_.integer(offset));
  }

  Held result() {
    return is_in_memory_ ? lower_.found_at(held_.address, form_, true)
                         : Held{.state = lower_.there(), .elements = held_.elements};
  }

 private:
  std::pair<Reg, int64_t> locate(Place place) {
    Reg base = held_.address = lower_.address_of(held_, form_);
    const auto advance = [&](Reg count) {
      base = code_.apply(Op::kAdd, base, code_.apply(Op::kMul, count, code_.integer(form_.stride())));
    };
    if (place.varying != kNone) advance(place.varying);
    if (place.fixed > INT32_MAX / 8) advance(code_.integer(std::exchange(place.fixed, 0)));
    return {base, place.fixed * form_.stride()};
  }

  Lowering& lower_;
  scalar::Builder& code_;
  Held held_;
  Form form_;
  bool is_in_memory_;
};

void lower_reading(Lowering& lower, const Node& node) {
  const Value source = node.inputs[0];
  const std::vector<Place> places = places_in(lower.type(source).shape, *node.primitive, lower, node, 1);
  Table table(lower, lower.held(source), lower.form(source), places);
  Regs elements;
  for (const Place place : places) elements.push_back(table.read(place));
  lower.set(node.output(), std::move(elements));
}

// The primitive that this scatter, or its adding form, undoes. Null for any other.
const Primitive* reader_for(const Node& node) {
  for (const auto& [scatter, reader] :
       {std::pair(&kScatterAdd, &kGather), {&kScatterAddElements, &kGatherElements}, {&kUnslice, &kSlice}}) {
    if (node.is(*scatter) || node.is(*adding_form(*scatter))) return reader;
  }
  return nullptr;
}

// For an array of values, which fill one box of the total.
void add_box(Lowering& lower, const Node& node, size_t first, Table& table) {
  const Type& total = lower.type(node.output());
  Strided box(total.shape);
  Place start{kNone, 0};
  if (reader_for(node) == &kSlice) {
    box = box_in(total.shape, lower, node, first + 2);
  } else {
    const auto settings = IndexSettings::of(node.args());
    const int axis = checked_axis(settings.axis, total.shape.rank());
    start =
        index_places(lower, node, first + 1, std::exchange(box.shape[axis], 1), box.strides[axis], settings.wrap)[0];
  }
  const auto add = [dtype = total.dtype, box](const Operands& at) {
    add_strided(dtype, at.outputs[0], box, at.inputs[0]);
  };
  lower.call(node, add, node.inputs[first], table.address(start));
}

// Adds the values at input `first` to a total. The scatter's other inputs follow them.
void add_scattered(Lowering& lower, const Node& node, size_t first, Held total) {
  const Primitive& reader = *reader_for(node);
  const Value result = node.output();
  const bool is_box = lower.form(node.inputs[first]).is_array();
  std::vector<Place> places;
  if (!is_box) places = places_in(lower.type(result).shape, reader, lower, node, first + (&reader == &kSlice ? 2 : 1));
  lower.bind(result, std::move(total));
  Table table(lower, lower.held(result), lower.form(result), places);
  table.prepare_to_write(true);
  is_box ? add_box(lower, node, first, table) : table.add(places, lower.elements(node.inputs[first]));
  lower.bind(result, table.result());
}

void lower_scatter_add(Lowering& lower, const Node& node) { add_scattered(lower, node, 0, lower.absent()); }

void lower_adding(Lowering& lower, const Node& node) {
  Reg present = lower.there();
  for (const Value operand : ValueList(node.inputs).subspan(1))
    present = lower.both(present, lower.is_there(lower.held(operand)));
  const Held total = lower.taken(node.inputs[0]);
  lower.branch(
      present, {node.output()}, [&] { add_scattered(lower, node, 1, total); },
      [&] { lower.bind(node.output(), total); });
}

void lower_row_writes(Lowering& lower, const Node& node) {
  const Shape& shape = lower.type(node.output()).shape;
  const std::vector<Place> places = index_places(lower, node, 2, shape[0], shape[1], false);
  Table table(lower, lower.taken(node.inputs[0]), lower.form(node.output()), places);
  table.prepare_to_write(false);
  const Held& rows = lower.held(node.inputs[1]);
  const Form form = lower.form(node.inputs[1]);
  if (form.is_array()) lower.code.copy(table.address(places[0]), rows.address, form.bytes());
  for (int64_t i = 0; i < std::ssize(rows.elements); ++i) {
    const Place row = places[i / shape[1]];
    table.write({row.varying, row.fixed + i % shape[1]}, rows.elements[i]);
  }
  lower.bind(node.output(), table.result());
}

// Whether it puts a few values in any places, or any number in one row that the table has.
bool has_few_places(Value values, Value indices, Value table, const Types& types) {
  const bool is_one_row = types[indices].shape.size() == 1 && Form::of(types[table]).is_array();
  return is_one_row || are_unrolled({values, indices}, types);
}

bool are_known(ValueList values, const Types& types) {
  return std::ranges::all_of(values, [&](Value value) { return types[value].value.has_value(); });
}

}  // namespace

Rule moving_rule(const Node& node, const Types& types) {
  const ValueList inputs(node.inputs);
  if (node.primitive->has(kView)) return lower_alias;
  if (node.is(kRequire)) return are_unrolled(inputs.subspan(1), types) ? lower_require : nullptr;
  if (node.is(kScatter))
    return node.args().text("keep", "last") == "last" && has_few_places(inputs[1], inputs[2], inputs[0], types)
               ? lower_row_writes
               : nullptr;
  if (node.is(kScatterAdd) || node.is(kScatterAddElements))
    return are_unrolled(inputs, types) ? lower_scatter_add : nullptr;
  if (!are_unrolled(ValueList(node.outputs), types)) return nullptr;
  if (node.is(kGather) || node.is(kGatherElements) || node.is(kSlice))
    return are_unrolled(inputs.subspan(1), types) ? lower_reading : nullptr;
  const bool rearranges = node.is(kTranspose) || node.is(kBroadcast) || node.is(kConcat) || node.is(kSplit) ||
                          node.is(kUnslice) || node.is(kPad);
  return rearranges && are_unrolled(inputs, types) ? lower_rearrangement : nullptr;
}

Rule adding_rule(const Node& node, const Types& types) {
  const Primitive* reader = reader_for(node);
  if (reader == nullptr) return nullptr;
  const ValueList operands = ValueList(node.inputs).subspan(1);
  const bool is_static = std::ranges::all_of(operands, [&](Value value) { return types[value].is_static(); });
  if (!is_static) return nullptr;
  if (reader == &kSlice) return are_known(operands.subspan(1), types) ? lower_adding : nullptr;
  const bool is_few = reader == &kGather ? has_few_places(operands[0], operands[1], node.output(), types)
                                         : are_unrolled(operands, types);
  return is_few ? lower_adding : nullptr;
}

}  // namespace backflow::small
