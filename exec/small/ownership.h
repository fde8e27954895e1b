#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "passes/types.h"

namespace backflow::small {

/// Says which use of an array may have its memory, so that `y[t] = v` and the gradient of `x[t]` cost one row.
class Ownership {
 public:
  Ownership(std::span<const Node* const> nodes, std::span<const Value> outputs, const Types& types);

  /// `use` is an input of a node, or a result of a block. It may if nothing can read that memory afterwards.
  bool may_take(const Value& use) const;

 private:
  struct Use {
    const Value* place;
    const Block* block;
    bool may_keep_address;
  };

  void add(const Node& node);

  const Types& types_;
  std::unordered_map<int, std::vector<Use>> uses_;  // by value, in order
};

}  // namespace backflow::small
