// The ways to take q, k and v out of one tensor, and those in which their gradients come together again:
//
//   Split(x)                Concat(dq, dk, dv)
//   Slice(x, bounds)        Sum(Unslice(dq, bounds), ...)
//   Gather(x, index)        Sum(ScatterAdd(dq, index), ...)
#pragma once

#include <optional>

#include "passes/attention/layout.h"
#include "passes/attention/readers.h"
#include "passes/types.h"

namespace backflow::attention {

/// A range along one axis.
struct Piece {
  std::optional<Layout> within(const Layout& layout) const { return layout.sliced(whole, axis, start, count); }

  Shape whole;
  int axis = 0;
  int64_t start = 0, count = 0;
};

/// Where the result of a static node lies in its first input, if it is a piece of that.
std::optional<Piece> piece_taken(const Types& types, Value value);

/// Where a node puts its first input among zeros.
std::optional<Piece> piece_spread(const Types& types, const Node& node);

struct Join {
  Value whole;
  Piece piece;
  size_t pieces;
};

/// The tensor that the value fills together with others, if it goes nowhere else.
std::optional<Join> join_of(const Types& types, const Readers& readers, Value value);

}  // namespace backflow::attention
