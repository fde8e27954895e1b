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
    size_t order;
    bool may_keep_address;
    Value view;  // what keeps it, if that is only a view
  };

  void add(const Node& node);
  bool is_over(const Use& use, const Use& last) const;

  const Types& types_;
  size_t count_ = 0;
  std::unordered_map<int, std::vector<Use>> uses_;  // by value, in order
};

}  // namespace backflow::small
