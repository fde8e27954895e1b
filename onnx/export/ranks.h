// Ranks that hang on a free size. PyTorch writes squeeze(d) as an If on a size, whose branches differ in rank:
//
//   y = If(shape(x)[d] == 1) { Squeeze(x, d) } else { x };  rest(y)
//
// Rules need one rank for each value. If the rest of the net works with either, each branch gets a copy of it:
//
//   If(shape(x)[d] == 1) { rest(Squeeze(x, d)) } else { rest(x) }
//
// Otherwise one branch is kept, behind a check that stops a run which would have taken the other:
//
//   rest(Assume(Squeeze(x, d), shape(x)[d] == 1))
#pragma once

#include <optional>
#include <vector>

#include "passes/types.h"

namespace backflow::onnx_export {

/// (x, condition): x. The run fails unless the condition is `expected`, and names the blob `blob`.
extern const Primitive kAssume;

class RankSettler {
 public:
  /// `examples` are the graph's arguments with the sizes of their examples. `declared` are the ranks of its results.
  RankSettler(std::vector<Type> arguments, std::vector<Type> examples, std::vector<std::optional<int>> declared,
              int most_copies)
      : arguments_(std::move(arguments)),
        examples_(std::move(examples)),
        declared_(std::move(declared)),
        most_copies_(most_copies) {}

  /// Settles the first such rank in a prepared graph, and prepares it again. Returns whether there was one.
  bool settle_next(Graph& graph, Types& types);
  /// Whether a copy, once all its own ranks were settled, may have turned out not to work.
  bool regrets_copies(const Graph& graph, const Types& types) const;

 private:
  struct Trial;
  Trial try_side(const Graph& graph, bool side) const;

  std::vector<Type> arguments_;
  std::vector<Type> examples_;
  std::vector<std::optional<int>> declared_;
  int most_copies_;
  int copies_ = 0;
};

}  // namespace backflow::onnx_export
