// Copying nodes, within a graph or into another.
#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace backflow {

/// Appends copies to the target's current block. A copy reads what stands for each input of its original.
class Cloner {
 public:
  /// Whose origin, scope and names a copy has.
  enum class Serving : uint8_t {
    kOriginal,  ///< The net of the original must then outlive the target.
    kCurrent,   ///< Those of any new node, and so no names.
  };
  /// May build something else in the place of a node, from what stands for its inputs. Gives its outputs, or none to
  /// have the node copied.
  using Rule = std::function<std::vector<Value>(const Node&, ValueList inputs)>;

  Cloner(Graph& target, Serving serving, Rule rule = {}) : graph_(target), serving_(serving), rule_(std::move(rule)) {}

  void map(Value original, Value stand_in) { stand_ins_[original.operator->()] = stand_in; }
  /// What stands for a value: itself, unless it has been mapped or copied.
  Value operator[](Value original) const;

  void clone(std::span<Node* const> nodes);
  /// Copies a block's nodes, as if called with these arguments. Returns its results.
  std::vector<Value> call(const Block& block, ValueList arguments);
  /// Makes an empty block of the target a copy of `from`.
  void fill(Block& empty, const Block& from);

 private:
  void clone(const Node& node);
  void note_copy(Value original, Value copy);

  Graph& graph_;
  const Serving serving_;
  const Rule rule_;
  std::unordered_map<const Value::Definition*, Value> stand_ins_;
};

}  // namespace backflow
