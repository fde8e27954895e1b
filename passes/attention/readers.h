#pragma once

#include <vector>

#include "graph/graph.h"

namespace backflow::attention {

/// The nodes that read each value, as the graph was when this was made.
class Readers {
 public:
  explicit Readers(const Graph& graph);

  /// Null stands for a block that yields the value.
  const std::vector<const Node*>& of(Value value) const { return readers_[value->id]; }
  /// The one reader, if it is in the value's block, or null. A newer value has none.
  const Node* only(Value value) const;
  /// Whether `a` comes before `b` in the same block.
  bool precedes(const Node& a, const Node& b) const;

 private:
  void visit(const Block& block);

  std::vector<std::vector<const Node*>> readers_;
  std::vector<int> places_;  // by the first output
};

}  // namespace backflow::attention
