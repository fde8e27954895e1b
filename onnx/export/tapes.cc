#include "onnx/export/tapes.h"

#include <algorithm>
#include <numeric>

#include "ops/regions.h"
#include "ops/sequences.h"
#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

// ONNX Runtime copies a sequence on each insertion, so a long one costs quadratic time. Rows are joined in runs of
// this many, which keeps both the runs and their list short.
constexpr int64_t kRowsInRun = 128;
// That takes a second Loop, and its time to load a model doubles with each nested graph. So only outer loops have runs.
constexpr int kDeepestWithRuns = 2;

int depth_of(const Body& body) { return body.parent == nullptr ? 0 : 1 + depth_of(*body.parent); }

Wire joined(Wire sequence) { return op("ConcatFromSequence", {sequence}, {{"axis", 0}}); }

Wires part_of(const Wires& wires, size_t first, size_t count) {
  return {wires.begin() + static_cast<ptrdiff_t>(first), wires.begin() + static_cast<ptrdiff_t>(first + count)};
}

// Gives the last carries and whether to go on, and scans the columns. If `filled` is empty, it makes the trips of one
// run, and the columns hold only what those add.
Builder::Trip collect(Wire condition, const Wires& initial, const std::vector<Column>& columns, const Wires& filled,
                      const std::function<Builder::Trip(const Wires&)>& trip) {
  Builder& build = condition.builder();
  const size_t count = initial.size();
  Wires start = initial;
  start.push_back(condition);
  for (size_t i = 0; i < columns.size(); ++i) {
    if (columns[i].row) continue;
    const DType dtype = columns[i].dtype;
    start.push_back(filled.empty() ? build.add("SequenceEmpty", {}, {{"dtype", type_code(dtype)}}, {dtype})[0]
                                   : op("SequenceConstruct", {filled[i]}));
  }
  const Wire limit = filled.size() < columns.size() ? build.integer(kRowsInRun) : Wire();
  const Wires last = build.loop(limit, condition, start, [&](Wire, const Wires& carries) {
    Builder::Trip given = trip(part_of(carries, 0, count));
    given.carries.push_back(given.go_on);
    const Wires rows = std::exchange(given.scanned, {});
    for (size_t i = 0; i < rows.size(); ++i) {
      if (columns[i].row) {
        given.scanned.push_back(rows[i]);
      } else {
        given.carries.push_back(op("SequenceInsert", {carries[given.carries.size()], rows[i]}));
      }
    }
    return given;
  });
  Builder::Trip run{last[count], part_of(last, 0, count)};
  size_t flat = count + 1;
  size_t stacked = start.size();
  for (size_t i = 0; i < columns.size(); ++i) {
    const Wire rows = columns[i].row ? last[stacked++] : joined(last[flat++]);
    run.scanned.push_back(columns[i].row && !filled.empty() ? concat({filled[i], rows}) : rows);
  }
  return run;
}

}  // namespace

Wire absent_tensor(Builder& build, const Type& type) {
  return build.constant(Tensor::zeros(type.dtype, Shape(List(type.shape.rank(), 1))));
}

std::vector<Type> Slot::parts() const {
  if (tape != nullptr) {
    std::vector<Type> types{Type::tensor(DType::kInt64, {})};
    for (const Column& column : tape->columns()) {
      types.push_back(Type::tensor(column.dtype, unknown_shape(column.row ? column.row->rank() + 1 : 1)));
    }
    return types;
  }
  if (!type.is_tensor()) return {};
  if (!type.partial) return {Type::tensor(type.dtype, type.shape)};
  return {Type::tensor(type.dtype, unknown_shape(type.shape.rank())), Type::tensor(DType::kBool, {})};
}

void Slot::pack(Builder& build, const Held& held, Wires& wires) const {
  if (tape != nullptr) {
    const Wires all = held.wires.empty() ? tape->empty(build) : held.wires;
    wires.insert(wires.end(), all.begin(), all.end());
  } else if (type.is_tensor()) {
    const bool exists = !held.wires.empty();
    wires.push_back(exists ? held.wires[0] : absent_tensor(build, type));
    if (!exists && !type.partial && type.is_static()) {  // On a path that never runs, but must have valid shapes.
      wires.back() = expand(wires.back(), build.integers({type.shape.begin(), type.shape.end()}));
    }
    if (type.partial) wires.push_back(held.present ? held.present : build.constant(Tensor::scalar(exists)));
  }
}

Held Slot::unpack(Wires::const_iterator& next) const {
  Held held;
  const size_t count = tape != nullptr ? tape->columns().size() + 1 : type.is_tensor() ? 1 : 0;
  for (size_t i = 0; i < count; ++i) held.wires.push_back(*next++);
  if (type.is_tensor() && type.partial) held.present = *next++;
  return held;
}

Held Slot::choose(Wire condition, const std::function<Held()>& yes, const std::function<Held()>& no) const {
  const auto packed = [&](const Held& held) {
    Wires wires;
    pack(condition.builder(), held, wires);
    return wires;
  };
  const Wires merged =
      condition.builder().branch(condition, [&] { return packed(yes()); }, [&] { return packed(no()); });
  auto next = merged.cbegin();
  return unpack(next);
}

TapeLayout::TapeLayout(std::vector<Slot> record) : fields_(std::move(record)) {
  for (const Slot& field : fields_) std::ranges::copy(field.parts(), std::back_inserter(parts_));
  const auto holds_still = [](const Type& part) { return part.is_static() && part.shape.rank() < Shape::kMaxRank; };
  const bool needs_index = !std::ranges::all_of(parts_, holds_still);
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Type& part = parts_[i];
    if (needs_index && part.is_static(DType::kInt64) && part.shape.rank() == 1) {
      indexed_.push_back(i);
      continue;
    }
    const auto shared = std::ranges::find_if(columns_, [&](const Column& column) {
      return !holds_still(part) && !column.row && column.dtype == part.dtype;
    });
    const size_t place = shared - columns_.begin();
    if (shared == columns_.end()) {
      columns_.push_back({part.dtype, holds_still(part) ? std::optional(part.shape) : std::nullopt});
      members_.emplace_back();
      flat_count_ += holds_still(part) ? 0 : 1;
    }
    members_[place].push_back(i);
  }
  if (!needs_index) return;
  index_entries_.assign(2 * flat_count_, 1);
  for (size_t i = 0; i < members_.size(); ++i) {
    if (columns_[i].row) continue;
    if (members_[i].size() > 1) index_entries_.push_back(std::ssize(members_[i]));
    for (const size_t part : members_[i]) index_entries_.push_back(parts_[part].shape.rank());
  }
  for (const size_t part : indexed_) index_entries_.push_back(parts_[part].shape[0]);
  columns_.push_back({DType::kInt64, Shape{std::reduce(index_entries_.begin(), index_entries_.end())}});
}

Wires TapeLayout::empty(Builder& build) const {
  Wires tape{build.integer(0)};
  for (const Column& column : columns_) {
    tape.push_back(build.constant(Tensor::zeros(column.dtype, Shape{0} + column.row.value_or(Shape()))));
  }
  return tape;
}

// Pop only lowers the length. What it leaves in a flat column does no harm, since the index skips it.
Wires TapeLayout::used_columns(const Wires& tape) const {
  Wires used(tape.begin() + 1, tape.end());
  for (size_t i = 0; i < used.size(); ++i) {
    if (!columns_[i].row || used[i].constant() != nullptr) continue;
    used[i] = slice(used[i], tape[0].builder().integers({0}), unsqueeze(tape[0], {0}));
  }
  return used;
}

Wire TapeLayout::ends_of(const Wires& tape) const {
  if (!has_index()) return {};
  if (tape.back().constant() != nullptr) return tape[0].builder().integers(List(flat_count_));
  Wires sizes;
  for (size_t i = 0; i < columns_.size(); ++i) {
    if (!columns_[i].row) sizes.push_back(shape_of(tape[i + 1]));
  }
  return concat(sizes);
}

Wires TapeLayout::rows(Builder& build, const std::vector<Held>& record, Wire& ends) const {
  Wires parts;
  for (size_t i = 0; i < fields_.size(); ++i) fields_[i].pack(build, record[i], parts);
  Wires rows;
  Wires growth;
  Wires index(2);
  for (size_t i = 0; i < members_.size(); ++i) {
    if (columns_[i].row) {
      rows.push_back(parts[members_[i][0]]);
      continue;
    }
    Wires lines, sizes;
    for (const size_t part : members_[i]) {
      lines.push_back(parts_[part].shape.rank() == 1 ? parts[part] : as_vector(parts[part]));
      sizes.push_back(shape_of(lines.back()));
    }
    if (sizes.size() > 1) index.insert(index.end(), sizes.begin(), sizes.end());
    for (const size_t part : members_[i]) index.push_back(shape_of(parts[part]));
    growth.push_back(shape_of(rows.emplace_back(concat(lines))));
  }
  if (has_index()) {
    for (const size_t part : indexed_) index.push_back(parts[part]);
    index[0] = ends;
    index[1] = ends = ends + concat(growth);
    rows.push_back(concat(index));
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    if (columns_[i].row) rows[i]->shape = columns_[i].row;
  }
  return rows;
}

Wires TapeLayout::push(const Wires& tape, const std::vector<Held>& record) const {
  Wire ends = ends_of(tape);
  const Wires added = rows(tape[0].builder(), record, ends);
  const Wires used = used_columns(tape);
  Wires longer{tape[0] + 1};
  for (size_t i = 0; i < used.size(); ++i) {
    longer.push_back(concat({used[i], columns_[i].row ? unsqueeze(added[i], {0}) : added[i]}));
  }
  return longer;
}

std::vector<Held> TapeLayout::read(const Wires& tape, Wire place) const {
  const Wires index =
      has_index() ? split(gather(tape.back(), place), place.builder().integers(index_entries_), index_entries_.size())
                  : Wires();
  auto entry = index.begin() + 2 * flat_count_;
  Wires wires(parts_.size());
  for (size_t i = 0, flat = 0; i < members_.size(); ++i) {
    const std::vector<size_t>& members = members_[i];
    if (columns_[i].row) {
      wires[members[0]] = gather(tape[i + 1], place);
      continue;
    }
    Wires lines{slice(tape[i + 1], index[flat], index[flat_count_ + flat])};
    ++flat;
    if (members.size() > 1) lines = split(lines[0], *entry++, members.size());
    for (size_t k = 0; k < members.size(); ++k, ++entry) {
      wires[members[k]] = parts_[members[k]].shape.rank() == 1 ? lines[k] : reshape(lines[k], *entry);
    }
  }
  for (const size_t part : indexed_) wires[part] = *entry++;
  std::vector<Held> record;
  record.reserve(fields_.size());
  auto next = wires.cbegin();
  for (const Slot& field : fields_) record.push_back(field.unpack(next));
  return record;
}

std::vector<Held> TapeLayout::read_if(Wire condition, const Wires& tape, Wire place) const {
  Builder& build = place.builder();
  std::vector<Slot> slots = fields_;
  for (Slot& slot : slots) slot.type.partial = true;
  const auto pack = [&](const std::vector<Held>& record) {
    Wires wires;
    for (size_t i = 0; i < slots.size(); ++i) slots[i].pack(build, record[i], wires);
    return wires;
  };
  std::vector<Held> record(slots.size());
  const Wires merged = build.branch(condition, [&] { return pack(read(tape, place)); }, [&] { return pack(record); });
  auto next = merged.cbegin();
  for (size_t i = 0; i < slots.size(); ++i) record[i] = slots[i].unpack(next);
  return record;
}

Slots::Slots(const Graph& graph, const Types& types) : types_(types), parents_(graph.value_count()) {
  std::iota(parents_.begin(), parents_.end(), 0);
  for_each_node(graph.top(), [&](const Node& node) {
    const auto add_groups = [&](const Values& values) {
      for (const Value value : values) {
        const Type& type = types[value];
        if (type.fields != nullptr) groups_[value->id] = {type, std::vector(type.fields->size(), -1)};
      }
    };
    add_groups(node.outputs);
    for (const Block* region : node.regions) add_groups(region->arguments);
  });
  for_each_node(graph.top(), [&](const Node& node) { link(node); });
}

int Slots::root(int id) {
  while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
  return id;
}

void Slots::join(int a, int b) {
  const int kept = root(a);
  const int gone = root(b);
  if (kept == gone) return;
  parents_[gone] = kept;
  const Group other = std::move(groups_.extract(gone).mapped());
  widen(groups_[kept].type, other.type);
  for (size_t i = 0; i < other.inner.size() && i < groups_[root(kept)].inner.size(); ++i) {
    int& inner = groups_[root(kept)].inner[i];
    if (inner < 0) {
      inner = other.inner[i];
    } else if (other.inner[i] >= 0) {
      join(inner, other.inner[i]);
    }
  }
}

// What is certain to be absent or empty has no wires, so it fits any layout.
void Slots::join(Value a, Value b) {
  if (types_[a].fields != nullptr && types_[b].fields != nullptr) join(a->id, b->id);
}

void Slots::link(const Node& node) {
  const auto join_sources = [&](const Values& values) {
    for (const Value value : values) for_each_source(value, [&](Value source) { join(value, source); });
  };
  for (const Block* region : node.regions) join_sources(region->arguments);
  if (!node.regions.empty()) return join_sources(node.outputs);
  if (node.inputs.empty() || types_[node.output()].fields == nullptr) return;
  join(node.output(), node.inputs[0]);
  if (node.is(kTapeCut)) join(node.output(), node.outputs.back());
  if (node.is(kTapeSplice)) {
    join(node.output(), node.inputs[1]);
    // What an absent end leaves out comes to lie inside the tape, as absent elements.
    const Type gaps{.kind = Type::Kind::kTape, .fields = std::make_shared<const std::vector<Type>>(1, Type::missing())};
    if (types_[node.inputs[1]].partial) widen(groups_[root(node.output()->id)].type, gaps);
  }
  if (!node.is(kPush) && !node.is(kPop)) return;
  const Values& record = node.is(kPush) ? node.inputs : node.outputs;
  for (size_t i = 1; i < record.size(); ++i) {
    if (types_[record[i]].fields == nullptr) continue;
    int& inner = groups_[root(node.output()->id)].inner.at(i - 1);
    if (inner < 0) inner = record[i]->id;
    join(inner, record[i]->id);
  }
}

const TapeLayout* Slots::layout_of(int id) {
  Group& group = groups_[root(id)];
  if (group.layout != nullptr) return group.layout;
  const auto is_any = [](const Type& field) { return field.kind == Type::Kind::kAny; };
  if (group.type.fields == nullptr || std::ranges::any_of(*group.type.fields, is_any)) {
    fail("what it keeps for later has no one element type and rank");
  }
  std::vector<Slot> record;
  record.reserve(group.inner.size());
  for (size_t i = 0; i < group.inner.size(); ++i) {
    record.push_back({(*group.type.fields)[i], group.inner[i] < 0 ? nullptr : layout_of(group.inner[i])});
  }
  return group.layout = &layouts_.emplace_back(std::move(record));
}

Slot Slots::operator[](Value value) {
  return {types_[value], types_[value].fields == nullptr ? nullptr : layout_of(value->id)};
}

Wires collecting_loop(Wire condition, const Wires& initial, const std::vector<Column>& columns, const Wires& filled,
                      const std::function<Builder::Trip(const Wires&)>& trip) {
  Builder& build = condition.builder();
  const size_t count = initial.size();
  const auto is_scanned = [](const Column& column) { return column.row.has_value(); };
  if (std::ranges::all_of(columns, is_scanned) || depth_of(build.current()) > kDeepestWithRuns) {
    Builder::Trip all = collect(condition, initial, columns, filled, trip);
    all.carries.insert(all.carries.end(), all.scanned.begin(), all.scanned.end());
    return all.carries;
  }
  Wires start = initial;
  for (const Wire column : filled) start.push_back(op("SequenceConstruct", {column}));
  Wires last = build.loop({}, condition, start, [&](Wire, const Wires& carries) {
    Builder::Trip run = collect(build.current().arguments[1], part_of(carries, 0, count), columns, {}, trip);
    for (const Wire rows : std::exchange(run.scanned, {})) {
      run.carries.push_back(op("SequenceInsert", {carries[run.carries.size()], rows}));
    }
    return run;
  });
  for (size_t i = count; i < last.size(); ++i) last[i] = joined(last[i]);
  return last;
}

}  // namespace backflow::onnx_export
