#include "onnx/export/sequences.h"

#include <algorithm>

#include "onnx/export/prepare.h"
#include "ops/sequences.h"
#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

Wire move_axis(Wire x, int rank, int from, int to) {
  List order = axes_between(0, rank);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Wire reversed(Wire x) {
  Builder& build = x.builder();
  return op("Slice",
            {x, build.integers({-1}), build.integers({-kLastPlace}), build.integers({0}), build.integers({-1})});
}

// Calls `rows(i, ends)` for each i below `count`, and appends what it gives to the columns. `ends` may be null.
Wires collect(Wire count, Wire ends, const std::vector<Column>& columns, const Wires& filled,
              const std::function<Wires(Wire, Wire&)>& rows) {
  Wires initial{number(count, 0)};
  if (ends) initial.push_back(ends);
  const Wires last = collecting_loop(is_positive(count), initial, columns, filled, [&](Wires carries) {
    Wire none;
    Wires added = rows(carries[0], ends ? carries[1] : none);
    carries[0] = carries[0] + 1;
    return Builder::Trip{less(carries[0], count), carries, std::move(added)};
  });
  return {last.begin() + std::ssize(initial), last.end()};
}

// The tape with `count` more records.
Wires extended(const TapeLayout& layout, const Wires& tape, Wire count,
               const std::function<std::vector<Held>(Wire)>& record) {
  Wires longer = collect(count, layout.ends_of(tape), layout.columns(), layout.used_columns(tape),
                         [&](Wire i, Wire& ends) { return layout.rows(count.builder(), record(i), ends); });
  longer.insert(longer.begin(), tape[0] + count);
  return longer;
}

// A sequence has one field. Its wires are the length, the elements, their flags if any may be absent, and the index
// unless they have one static shape. The index has a row of a start, an end and the dimensions for each.
class SequenceRule {
 public:
  SequenceRule(Builder& build, const Node& node, const std::vector<Held>& inputs, Slots& slots)
      : build_(build), node_(node), inputs_(inputs), slots_(slots) {}

  std::vector<Held> outputs() {
    if (node_.is(kTapeLength)) return {{{length()}}};
    if (node_.is(kTapeExtents)) return {{{extents()}}};
    if (node_.is(kJoinByRank)) return {join()};
    const TapeLayout* layout = slots_[node_.output()].tape;
    if (layout == nullptr) return std::vector<Held>(node_.outputs.size());
    if (node_.is(kTapeCut)) return cut(*layout);
    return {{node_.is(kTapeSplit) ? split(*layout) : splice(*layout)}};
  }

 private:
  Wire tensor(size_t i) const { return inputs_[i].wires[0]; }
  Wires tape(size_t i, const TapeLayout& layout) const {
    return inputs_[i].wires.empty() ? layout.empty(build_) : inputs_[i].wires;
  }
  Wire length() const { return inputs_[0].wires.empty() ? build_.integer(0) : inputs_[0].wires[0]; }
  int axis(int rank) const { return checked_axis(SequenceSettings::of(node_.args()).axis, rank); }
  bool is_stack() const { return slots_[node_.inputs[1]].type.shape.rank() != 1; }
  bool is_reversed() const { return SequenceSettings::of(node_.args()).reverse; }
  Wire part_count() const { return is_stack() ? tensor(1) : size_of(tensor(1)); }
  // The place in the sequence of part i of the joined tensor, or the other way round.
  Wire counterpart(Wire i) const { return is_reversed() ? part_count() - 1 - i : i; }

  Wire extents() const {
    if (inputs_[0].wires.empty()) return build_.integers({});
    const TapeLayout& layout = *slots_[node_.inputs[0]].tape;
    const Shape& shape = layout.fields()[0].type.shape;
    const int along = axis(shape.rank());
    if (layout.has_index()) return gather(layout.used_columns(inputs_[0].wires).back(), build_.integer(2 + along), 1);
    return expand(build_.integer(shape[along]), unsqueeze(length(), {0}));
  }

  std::vector<Held> cut(const TapeLayout& layout) const {
    const Wires whole = tape(0, layout);
    Wires older = whole;
    older[0] = at_least(whole[0] - tensor(1), 0);
    if (node_.outputs.size() == 1) return {{older}};
    const auto newer = [&](Wire i) { return layout.read(whole, older[0] + i); };
    return {{older}, {extended(layout, layout.empty(build_), whole[0] - older[0], newer)}};
  }

  Wires splice(const TapeLayout& layout) const {
    const Wires& newer = inputs_[1].wires;
    const bool may_end_early = slots_[node_.inputs[1]].type.partial;
    return extended(layout, tape(0, layout), tensor(2), [&](Wire i) {
      if (newer.empty()) return std::vector<Held>(1);
      const Wire place = newer[0] - tensor(2) + i;
      return may_end_early ? layout.read_if(is_positive(place + 1), newer, place) : layout.read(newer, place);
    });
  }

  Wires split(const TapeLayout& layout) const {
    const int rank = slots_[node_.inputs[0]].type.shape.rank();
    const Wire x = tensor(0);
    if (!is_stack()) {
      const Wire ends = running_sum(tensor(1));
      const Wire starts = ends - tensor(1);
      return extended(layout, layout.empty(build_), part_count(), [&](Wire i) {
        const Wire part = unsqueeze(counterpart(i), {0});
        return std::vector<Held>{{{slice(x, gather(starts, part), gather(ends, part), axis(rank))}}};
      });
    }
    Wire stack = move_axis(x, rank, axis(rank), 0);
    if (is_reversed()) stack = reversed(stack);
    const Wire count = dimensions(stack, 0, 1);
    Wires parts{tensor(1), layout.has_index() ? as_vector(stack) : stack};
    if (layout.fields()[0].type.partial) parts.push_back(filled(DType::kBool, count, 1));
    if (!layout.has_index()) return parts;
    const Wire dims = dimensions(stack, 1);
    const Wire size = size_of(stack) / at_least(count, 1);
    const Wire starts = unsqueeze(count_to(tensor(1)), {1}) * size;
    Wires index{starts, starts + size};
    if (rank > 1) index.push_back(expand(dims, concat({count, build_.integers({rank - 1})})));
    parts.push_back(concat(index, 1));
    return parts;
  }

  // The elements in order, of which at least one is present. What an absent end leaves out comes first, as zeros.
  Wire stacked(const TapeLayout& layout, const Wires& columns, Wire element_shape) const {
    Wire stack = columns[0];
    if (layout.has_index()) {
      const Wire size = reduce("ReduceProd", concat({build_.integers({1}), element_shape}), {0});
      Wire offsets = count_to(size);
      // An absent element is a single zero.
      if (layout.fields()[0].type.partial) offsets = offsets * unsqueeze(as_int64(columns[1]), {1});
      stack = gather(stack, slice(columns.back(), 0, 1, 1) + offsets);
      stack = reshape(stack, concat({dimensions(stack, 0, 1), element_shape}));
    }
    if (!slots_[node_.inputs[0]].type.partial) return stack;
    return concat({filled(stack->dtype, concat({unsqueeze(tensor(1) - length(), {0}), element_shape})), stack});
  }

  // With the joined axis first.
  Wire concatenated(const TapeLayout& layout, Wire element_shape) const {
    const Type& element = layout.fields()[0].type;
    const int rank = element.shape.rank();
    List others = axes_between(0, rank);
    others.erase(others.begin() + axis(rank));
    const Wire rest = gather(element_shape, build_.integers(others));
    const Wire start = build_.constant(Tensor::zeros(element.dtype, {0}));
    const Wires line = collect(part_count(), {}, {{element.dtype}}, {start}, [&](Wire i, Wire&) {
      const Wire place = counterpart(i) + length() - part_count();
      const Wire part = layout.read_if(is_positive(place + 1), inputs_[0].wires, place)[0].wires[0];
      const Wire shape = concat({gather(tensor(1), unsqueeze(i, {0})), rest});
      return Wires{as_vector(expand(move_axis(part, rank, axis(rank), 0), shape))};
    });
    return reshape(line[0], concat({reduce("ReduceSum", tensor(1), {0}, true), rest}));
  }

  Held join_elements(const TapeLayout& layout, const Wires& columns) const {
    const Type& element = layout.fields()[0].type;
    Wire shape = build_.integers({element.shape.begin(), element.shape.end()});
    if (layout.has_index()) {
      const Wire example = element.partial ? op("ArgMax", {columns[1]}, {{"keepdims", 0}}) : build_.integer(0);
      shape = slice(gather(columns.back(), example), 2, kLastPlace);
    }
    const int rank = element.shape.rank() + (is_stack() ? 1 : 0);
    Wire whole = is_stack() ? stacked(layout, columns, shape) : concatenated(layout, shape);
    if (is_stack() && is_reversed()) whole = reversed(whole);
    return {{move_axis(whole, rank, 0, axis(rank))}};
  }

  Held join() const {
    const Slot result = slots_[node_.output()];
    const auto if_empty = [&]() -> Held {
      const Type third = inputs_.size() == 3 ? slots_[node_.inputs[2]].type : Type();
      if (third.is_tensor() && third.dtype == result.type.dtype && third.shape.rank() == result.type.shape.rank()) {
        return inputs_[2];
      }
      Shape none = result.type.shape;
      for (int i = 0; i < none.rank(); ++i) none[i] = std::max<int64_t>(none[i], 0);
      return {{build_.constant(Tensor::zeros(result.type.dtype, none))}};
    };
    const auto nothing = [] { return Held(); };
    const auto joined = [&] {
      const Slot sequence = slots_[node_.inputs[0]];
      if (inputs_[0].wires.empty() || !sequence.tape->fields()[0].type.is_tensor()) return nothing();
      const Wires columns = sequence.tape->used_columns(inputs_[0].wires);
      const auto elements = [&] { return join_elements(*sequence.tape, columns); };
      if (!result.type.partial) return elements();
      const bool has_flags = sequence.tape->fields()[0].type.partial;
      return result.choose(is_positive(has_flags ? reduce("ReduceSum", as_int64(columns[1]), {0}) : length()), elements,
                           nothing);
    };
    if (!result.type.is_tensor()) return {};
    const bool is_plain =
        !result.type.partial && !inputs_[0].wires.empty() && !slots_[node_.inputs[0]].tape->has_index();
    if (inputs_.size() == 2 || (is_plain && is_stack())) return joined();
    // An absent sequence gives an absent result, even with no elements.
    const bool may_be_absent = slots_[node_.inputs[0]].type.partial;
    return may_be_absent ? joined() : result.choose(is_positive(part_count()), joined, if_empty);
  }

  Builder& build_;
  const Node& node_;
  const std::vector<Held>& inputs_;
  Slots& slots_;
};

}  // namespace

bool works_on_sequences(const Primitive& primitive) {
  return &primitive == &kJoinByRank || std::ranges::count(sequence_primitives(), &primitive) > 0;
}

std::vector<Held> translate_sequence(Builder& build, const Node& node, const std::vector<Held>& inputs, Slots& slots) {
  std::vector<Held> outputs(node.outputs.size());
  // An absent count, size or tensor to split makes every output absent.
  Wire present;
  const size_t needed = node.is(kTapeSplice) ? 2 : node.is(kTapeSplit) ? 0 : 1;
  for (size_t i = needed; i < std::min<size_t>(inputs.size(), node.is(kTapeSplice) ? 3 : 2); ++i) {
    if (inputs[i].wires.empty()) return outputs;
    if (inputs[i].present) present = present ? both(present, inputs[i].present) : inputs[i].present;
  }
  SequenceRule rule(build, node, inputs, slots);
  if (!present) return rule.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = slots[node.outputs[i]].choose(present, [&] { return rule.outputs()[i]; }, [] { return Held(); });
  }
  return outputs;
}

}  // namespace backflow::onnx_export
