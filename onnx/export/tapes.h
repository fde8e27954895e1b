// Absent gradients and tapes, which ONNX lacks, as plain tensors.
#pragma once

#include <deque>

#include "onnx/export/wires.h"
#include "passes/types.h"

namespace backflow::onnx_export {

/// What stands for a value of the graph.
///
/// A tensor is one wire. While it is absent, that wire holds a single zero of its rank, which broadcasts to any shape:
/// a sum needs no test. A tape is the wires of its layout. An absent tape is an empty one.
struct Held {
  Wires wires;   ///< None if it is certain to be absent, or an empty tape.
  Wire present;  ///< A bool scalar. Null for a tape, and for a tensor that is certain to be there.
};

/// What an absent tensor of that type holds.
Wire absent_tensor(Builder& build, const Type& type);

class TapeLayout;

/// A place that values of one type pass through, such as a carry or a field of a record, with a fixed list of wires.
struct Slot {
  /// The types of its wires.
  std::vector<Type> parts() const;
  /// Appends the wires.
  void pack(Builder& build, const Held& held, Wires& wires) const;
  /// Takes them from `next`, and advances it.
  Held unpack(Wires::const_iterator& next) const;
  /// An If whose one result passes through here.
  Held choose(Wire condition, const std::function<Held()>& yes, const std::function<Held()>& no) const;

  Type type;
  const TapeLayout* tape = nullptr;
};

/// One tensor that a tape appends to.
struct Column {
  DType dtype;
  std::optional<Shape> row;  ///< Nothing if it holds rows of any shape, flattened and end to end.
};

/// A tape is its length and some columns. Each wire of a record that has a static shape has a column of its own. The
/// others, those of nested tapes among them, share one flat column for each element type. Then a last column is their
/// index: where the record starts in each flat column, where it ends, the sizes and shapes of its wires, and any short
/// vectors of int64 that it holds.
class TapeLayout {
 public:
  explicit TapeLayout(std::vector<Slot> record);

  const std::vector<Slot>& fields() const { return fields_; }
  const std::vector<Column>& columns() const { return columns_; }
  bool has_index() const { return flat_count_ > 0; }

  Wires empty(Builder& build) const;
  Wires push(const Wires& tape, const std::vector<Held>& record) const;
  /// The record at an int64 scalar, the oldest being 0.
  std::vector<Held> read(const Wires& tape, Wire place) const;
  /// The same where a bool scalar holds. Elsewhere every field is absent.
  std::vector<Held> read_if(Wire condition, const Wires& tape, Wire place) const;

  /// The parts of push(), for a loop that collects its rows. `ends` is null unless the tape has an index.
  Wires used_columns(const Wires& tape) const;
  Wire ends_of(const Wires& tape) const;
  /// What the record adds to each column. Advances `ends`.
  Wires rows(Builder& build, const std::vector<Held>& record, Wire& ends) const;

 private:
  std::vector<Slot> fields_;
  std::vector<Type> parts_;  // of a record
  std::vector<Column> columns_;
  std::vector<std::vector<size_t>> members_;  // by column: its parts
  std::vector<size_t> indexed_;               // the parts that lie in the index
  List index_entries_;                        // the lengths of the vectors in one of its rows
  int64_t flat_count_ = 0;
};

/// Gives one layout to all the values that may hold the same tape.
class Slots {
 public:
  Slots(const Graph& graph, const Types& types);

  /// Throws if the records of a tape do not have one element type and rank.
  Slot operator[](Value value);

 private:
  struct Group {
    Type type;
    std::vector<int> inner;  // by field: a member of its group if it is a tape, or -1
    const TapeLayout* layout = nullptr;
  };

  int root(int id);
  void join(int a, int b);
  void join(Value a, Value b);
  void link(const Node& node);
  const TapeLayout* layout_of(int id);

  const Types& types_;
  std::vector<int> parents_;
  std::unordered_map<int, Group> groups_;
  std::deque<TapeLayout> layouts_;
};

/// A loop that runs while its condition holds, and appends one row on each trip to each of `columns`, which start as
/// `filled`. A trip gives its rows as what it scans. Returns the last carries, and then the columns.
Wires collecting_loop(Wire condition, const Wires& initial, const std::vector<Column>& columns, const Wires& filled,
                      const std::function<Builder::Trip(const Wires& carries)>& trip);

}  // namespace backflow::onnx_export
