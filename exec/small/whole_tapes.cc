#include "exec/small/whole_tapes.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "ops/reference.h"
#include "ops/sequences.h"
#include "ops/type_rules.h"
#include "passes/fused.h"
#include "runtime/dispatch.h"
#include "runtime/tape.h"

namespace backflow::small {
namespace {

using Field = RecordLayout::Field;

// A flat tape, or one of the two ends.
class Link {
 public:
  explicit Link(int64_t word) : word_(word) {}
  explicit Link(const std::byte* record) : word_(std::bit_cast<int64_t>(record)) {}
  explicit Link(const Blob& blob) : word_(is_absent(blob) ? kAbsentEnd : *blob.tensor().data<int64_t>()) {}
  static Link stored_at(const std::byte* place) {
    Link link(kAbsentEnd);
    std::memcpy(&link.word_, place, sizeof(word_));
    return link;
  }

  void store_at(std::byte* place) const { std::memcpy(place, &word_, sizeof(word_)); }
  Blob blob() const { return word_ == kAbsentEnd ? absent_blob() : Tensor::scalar(word_); }
  bool is_absent_end() const { return word_ == kAbsentEnd; }
  bool has_record() const { return word_ != kAbsentEnd && word_ != kEmptyEnd; }
  const std::byte* record() const { return std::bit_cast<const std::byte*>(word_); }
  Link older(const RecordLayout& layout) const {
    if (!layout.is_in_blocks) return stored_at(record());
    const bool is_first = word_ % RecordLayout::kBlockBytes == RecordLayout::kLinkBytes;
    return is_first ? stored_at(record() - RecordLayout::kLinkBytes) : Link(record() - layout.bytes);
  }
  State state(const Field& field) const { return field.type.partial ? State(record()[field.state_offset]) : kIsThere; }

 private:
  int64_t word_;
};

// With the sizes of scalars known to the compiler, which saves a call for each record.
void copy_field(void* to, const void* from, int64_t bytes) {
  if (bytes == 8) {
    std::memcpy(to, from, 8);
  } else if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else if (bytes > 0) {
    std::memcpy(to, from, bytes);
  }
}

int64_t length_of(const RecordLayout& layout, Link tape) {
  int64_t length = 0;
  for (; tape.has_record(); tape = tape.older(layout)) ++length;
  return length;
}

[[noreturn]] void let_primitive_refuse(const Node& node, std::span<Blob> in, std::span<Blob> out) {
  node.primitive->apply(node.args(), in, out);
  fail(Error::Kind::kInternal, "{} refuses a flat tape, but no other", node.primitive->name);
}

void split_rows(const Node& node, const RecordLayout& layout, scalar::Arena& arena, std::span<Blob> in,
                std::span<Blob> out) {
  const Tensor& x = in[0].tensor();
  const int64_t count = in[1].tensor().item<int64_t>();
  if (x.rank() == 0 || x.shape()[0] != count) let_primitive_refuse(node, in, out);
  const Field& field = layout.fields[0];
  const int64_t bytes = Form::of(field.type).bytes();
  const bool reverse = SequenceSettings::of(node.args()).reverse;
  const auto* rows = static_cast<const std::byte*>(x.bytes());
  Link tape(kEmptyEnd);
  for (int64_t i = 0; i < count; ++i) {
    std::byte* record = arena.allocate(layout.bytes);
    std::exchange(tape, Link(record)).store_at(record);
    copy_field(record + field.offset, rows + (reverse ? count - 1 - i : i) * bytes, bytes);
    if (field.type.partial) record[field.state_offset] = std::byte{kIsThere};
  }
  out[0] = tape.blob();
}

void join_rows(const Node& node, const RecordLayout& layout, std::span<Blob> in, std::span<Blob> out) {
  const Field& field = layout.fields[0];
  const int64_t count = in[1].tensor().item<int64_t>();
  Link tape(in[0]);
  // Has the primitive judge an ordinary tape of the same length.
  const auto defer = [&] {
    Link rest(in[0]);
    std::vector<State> states;
    for (; rest.has_record(); rest = rest.older(layout)) states.push_back(rest.state(field));
    in[0] = rest.is_absent_end() ? absent_blob() : empty_tape();
    for (const Blob zeros = Tensor::zeros(field.type.dtype, field.type.shape); !states.empty(); states.pop_back()) {
      std::array record{std::move(in[0]), states.back() == kIsUnset ? Blob() : zeros};
      in[0] = make_tape(record);
    }
    if (count != 0) let_primitive_refuse(node, in, out);
    node.primitive->apply(node.args(), in, out);
  };
  if (count <= 0) return defer();
  Tensor result = Tensor::zeros(field.type.dtype, Shape{count} + field.type.shape);
  auto* rows = static_cast<std::byte*>(result.mutable_bytes());
  const int64_t bytes = Form::of(field.type).bytes();
  const bool reverse = SequenceSettings::of(node.args()).reverse;
  for (int64_t i = 0; i < count && !tape.is_absent_end(); ++i, tape = tape.older(layout)) {
    if (!tape.has_record() || tape.state(field) == kIsUnset) return defer();
    if (tape.state(field) == kIsAbsent) continue;
    copy_field(rows + (reverse ? i : count - 1 - i) * bytes, tape.record() + field.offset, bytes);
    if (!out[0].is_tensor()) out[0] = result;
  }
  if (tape.has_record()) defer();
}

void stack_whole_records(const RecordLayout& layout, Link tape, std::span<Blob> out) {
  std::vector<const std::byte*> records;
  for (; tape.has_record(); tape = tape.older(layout)) {
    const auto is_there = [&](const Field& field) { return tape.state(field) == kIsThere; };
    if (std::ranges::all_of(layout.fields, is_there)) records.push_back(tape.record());
  }
  for (size_t i = 0; i < out.size() && !records.empty(); ++i) {
    const Field& field = layout.fields[i];
    Shape shape = field.type.shape;
    shape[0] *= std::ssize(records);
    Tensor stacked = Tensor::uninitialized(field.type.dtype, shape);
    auto* to = static_cast<std::byte*>(stacked.mutable_bytes());
    const int64_t bytes = Form::of(field.type).bytes();
    for (const std::byte* record : records) copy_field(std::exchange(to, to + bytes), record + field.offset, bytes);
    out[i] = std::move(stacked);
  }
}

Link add_flat_tapes(const RecordLayout& layout, std::span<scalar::Arena> arenas, Link a, Link b);

// `sum` is a copy of the other term's record.
void add_field(const Field& field, std::span<scalar::Arena> arenas, std::byte* sum, Link term) {
  const State mine = Link(sum).state(field), theirs = term.state(field);
  if (theirs == kIsAbsent) return;
  std::byte* to = sum + field.offset;
  const std::byte* from = term.record() + field.offset;
  const Form form = Form::of(field.type);
  if (mine == kIsAbsent) {
    copy_field(to, from, form.bytes());
    sum[field.state_offset] = std::byte{theirs};
  } else if (mine == kIsUnset || theirs == kIsUnset) {
    Blob().tensor();
  } else if (field.nested != nullptr) {
    add_flat_tapes(*field.nested, arenas, Link::stored_at(to), Link::stored_at(from)).store_at(to);
  } else {
    dispatch(form.dtype, [&]<class T>(T) {
      T* total = reinterpret_cast<T*>(to);
      std::transform(total, total + form.size, reinterpret_cast<const T*>(from), total, kWrappingAdd);
    });
  }
}

Link add_flat_tapes(const RecordLayout& layout, std::span<scalar::Arena> arenas, Link a, Link b) {
  std::array<std::byte, sizeof(int64_t)> newest{};
  std::byte* link = newest.data();
  if (b.is_absent_end()) return a;
  for (; a.has_record() && b.has_record(); a = a.older(layout), b = b.older(layout)) {
    std::byte* sum = arenas[layout.arena].allocate(layout.bytes);
    std::memcpy(sum, a.record(), layout.bytes);
    for (const Field& field : layout.fields) add_field(field, arenas, sum, b);
    Link(sum).store_at(std::exchange(link, sum));
  }
  (a.has_record() ? a : b).store_at(link);
  return Link::stored_at(newest.data());
}

}  // namespace

const RecordLayout* whole_tape_of(const Node& node, const FlatTapes& tapes) {
  if (node.is(kTapeSplit) || node.is(kSum)) return tapes.layout(node.output());
  return node.is(kTapeJoin) || node.is(kTapeLength) || node.is(kStackRecords) ? tapes.layout(node.inputs[0]) : nullptr;
}

void apply_to_flat_tape(const Node& node, const RecordLayout& layout, std::span<scalar::Arena> arenas,
                        std::span<Blob> inputs, std::span<Blob> outputs) {
  std::ranges::fill(outputs, absent_blob());
  if (node.is(kSum)) {
    Link total(inputs[0]);
    for (const Blob& term : inputs.subspan(1)) total = add_flat_tapes(layout, arenas, total, Link(term));
    outputs[0] = total.blob();
  } else if (node.is(kTapeLength)) {
    outputs[0] = Tensor::scalar(length_of(layout, Link(inputs[0])));
  } else if (node.is(kStackRecords)) {
    stack_whole_records(layout, Link(inputs[0]), outputs);
  } else if (!is_absent(inputs[0]) && !is_absent(inputs[1])) {
    node.is(kTapeJoin) ? join_rows(node, layout, inputs, outputs)
                       : split_rows(node, layout, arenas[layout.arena], inputs, outputs);
  }
}

}  // namespace backflow::small
