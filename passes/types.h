#pragma once

#include <backflow/error.h>

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "graph/evaluator.h"

namespace backflow {

/// The type of every value of a graph, given those of its arguments. Small constants are folded on the way.
/// A node whose type rule refuses its inputs gets unknown types: it may lie on a path that never runs. A rule that
/// misreads its inputs is a bug, and throws.
class Types {
 public:
  Types(const Graph& graph, std::vector<Type> arguments);

  /// Starts afresh, after the graph has changed.
  void infer_all();
  /// For a new node without regions.
  void infer(const Node& node);
  void assume(Value value, Type type) { entry(value).type = std::move(type); }

  const Type& operator[](Value value) const { return entries_[value->id].type; }
  /// The value, if it is certain.
  const Tensor* constant(Value value) const;
  /// Whether all of a node's inputs and outputs have static types, and its type rule has nothing left to check.
  bool is_static(const Node& node) const { return !node.outputs.empty() && entries_[node.output()->id].is_settled; }
  /// Why the type rule refused the node's inputs, or null.
  const Error* refusal(const Node& node) const;
  /// Whether the node is sure to run without an error, if its inputs are set.
  bool cannot_fail(const Node& node) const;

 private:
  struct Entry {
    Type type;
    bool is_settled = false;
    std::shared_ptr<const Error> refusal;
  };

  Entry& entry(Value value);
  void infer(const Block& block);
  void infer_if(const Node& node);
  void infer_loop(const Node& node);
  bool apply_rule(const Node& node);
  void fold(const Node& node);

  const Graph& graph_;
  const std::vector<Type> arguments_;
  std::deque<Entry> entries_;  // References stay valid as it grows.
  Evaluator evaluator_;
  std::vector<const Type*> inputs_;
  std::vector<Type> outputs_;
};

}  // namespace backflow
