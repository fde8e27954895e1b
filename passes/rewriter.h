#pragma once

#include <functional>
#include <vector>

#include "passes/types.h"

namespace backflow {

/// Walks a graph in order, and lets a rule put new nodes in the place of each old one. New nodes take that node's
/// position, origin and scope. Nothing that exists is edited, so a rewrite cannot harm another reader of a value.
class Rewriter {
 public:
  /// Returns whether the node is to go. It is called after the node's regions have been rewritten.
  using Rule = std::function<bool(Rewriter&, Node&)>;

  /// Returns whether any value was replaced.
  static bool run(Graph& graph, Types& types, const Rule& rule);

  /// Later readers of `old` read `fresh`. Returns true, for rules to pass on.
  bool replace(Value old, Value fresh);
  bool replace(const Node& node, Value fresh) { return replace(node.output(), fresh); }

  /// Also of values that the rule has just made.
  const Type& type(Value value);
  /// The node of that primitive which makes `value`, if it is in the block being rewritten and has no other reader.
  Node* sole_use_of(Value value, const Primitive& primitive) const;
  int uses(Value value) const { return value->id < std::ssize(uses_) ? uses_[value->id] : 0; }

  /// `x` under a static shape: itself if it has that shape already.
  Value reshaped(Value x, const Shape& shape);

  Graph& graph;
  Types& types;

 private:
  Rewriter(Graph& target, Types& table, const Rule& rule);
  void rewrite(Block& block);
  void type_new_nodes();
  Value resolve(Value value) const;

  const Rule& rule_;
  std::vector<int> uses_;
  std::vector<Value> replacements_;
  size_t typed_ = 0;  // how many nodes of the current block have their types
  int first_new_value_ = 0;
};

}  // namespace backflow
