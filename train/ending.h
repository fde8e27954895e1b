// The end of a model: the softmax or sigmoid that it may apply to its scores, and what then rearranges or casts them.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "train/criteria.h"

namespace backflow {

class Ending {
 public:
  /// That of the graph's first result, which is the blob `output`. Throws if it holds probabilities on some paths only.
  Ending(Graph& graph, const Net& net, const std::string& output);

  Squashing squashing() const { return squashing_; }

  /// Repeats the ending without its squashing, through any branches and loops, and returns the result of that:
  ///
  ///   y = If(c) { Reshape(Softmax(a)) } { Softmax(b) }    =>    y, logits = If(c) { ..., Reshape(a) } { ..., b }
  ///
  /// The logarithm of a probability would not do: once that has rounded to 0 or 1, the rows that are most wrong get no
  /// gradient.
  Value add_logits();

 private:
  bool holds(Value value) const { return value->id < std::ssize(holds_) && holds_[value->id]; }
  void repeat(Block& block);
  void repeat_through(Node& node);
  Value logits_of(Value value);

  Graph& graph_;
  Squashing squashing_ = Squashing::kNone;
  std::vector<bool> holds_;    // by value: whether it is part of the ending
  std::vector<Value> logits_;  // by value
};

}  // namespace backflow
