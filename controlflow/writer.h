// From SSA back to named blobs. Regions become subnets, and what crosses their borders gets one name on both sides:
//
//   y = Loop(y0) { y * w }    =>    y = Alias(y0);  While { y = Mul(y, w) }
#pragma once

#include <memory_resource>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "runtime/name_table.h"

namespace backflow {

/// The graph as a net of primitives, whose inputs are its arguments and whose outputs are its results. Values keep
/// their names where those are unique. The graph must hold no node that only a pass makes.
Net to_net(const Graph& graph);

/// Writes nodes as operators. Names are settled from the outside in, so each reaches its writers and readers at every
/// depth in one walk.
class Writer {
 public:
  using Operators = std::vector<Operator>;

  /// No new blob gets a name that is in `taken`. Values before `first_new` are not this writer's to write.
  Writer(const Graph& graph, NameTable& taken, int first_new = 0, bool is_gradient = false);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  virtual ~Writer() = default;

  /// Of a block that reads nothing but its arguments.
  Net write_function(const Block& block);

  /// The blob that a new value is written to.
  std::string_view name_of(Value value);
  /// Where that is safe, has `source` written to the blob of `result`, which is computed from it.
  void update_in_place(Value result, Value source);

 protected:
  /// Each value is to end up in that blob, all at once.
  using Assignments = std::vector<std::pair<Value, std::string_view>>;

  /// Sets the name that a new value should have, or leaves it empty for a numbered one.
  virtual void propose_name(Value value, std::string& name) const { name = value->name; }
  /// A blob that holds a value which is not new.
  virtual std::string_view find_old(Value value) { return value->name; }

  bool is_new(Value value) const { return value->id >= first_new_; }
  /// Whether `source` has so many readers, one of which is the node without regions that makes `result`.
  bool is_update(Value result, Value source, int readers = 1) const;
  std::string_view numbered_name();
  /// An operator that serves no node: an Alias, or one that takes no input.
  Operator plumbing(const Primitive& primitive, std::string_view input, std::string_view output) const;

  void write(const Node& node, Operators& ops);
  /// Before a region's nodes are written: settles what it leaves in the blobs of its owner's outputs from `first` on.
  Assignments open(Block& region, size_t first);
  void assign(const Assignments& assignments, Operators& ops);

  NameTable& taken_;
  std::vector<std::string_view> names_;  // by value

 private:
  bool is_made_where_read(Value value) const;
  std::string_view read(Value value, Operators& ops);
  void copy(Value source, std::string_view target, Operators& ops);
  void alias(std::string_view source, std::string_view target, Operators& ops) const;
  void write_subnets(const Node& node, Operator& op, Operators& ops);

  const int first_new_;
  const bool is_gradient_;
  const std::vector<int> uses_;
  std::pmr::monotonic_buffer_resource text_;
  std::string prefix_;  // of numbered names
  int numbered_count_ = 0;

  // Scratch space.
  std::string proposal_;
  std::vector<std::string_view> sources_, changed_;
};

}  // namespace backflow
