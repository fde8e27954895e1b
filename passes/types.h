#pragma once

#include <backflow/error.h>

#include <array>
#include <memory>
#include <optional>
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

  const Type& operator[](Value value) const { return entry(value).type; }
  /// The value, if it is certain.
  const Tensor* constant(Value value) const;
  /// The same, if it has one element.
  std::optional<double> number(Value value) const;
  /// Whether all of a node's inputs and outputs have static types, and its type rule has nothing left to check.
  bool is_static(const Node& node) const { return !node.outputs.empty() && entry(node.output()).is_settled; }
  /// Why the type rule refused the node's inputs, or null.
  const Error* refusal(const Node& node) const;
  /// Whether the node is sure to run without an error, if its inputs are set.
  bool cannot_fail(const Node& node) const;
  /// How often a type rule has been applied, for tests of how that grows.
  int64_t rules_applied() const { return rules_applied_; }

 private:
  struct Entry {
    Type type;
    bool is_settled = false;
    std::shared_ptr<const Error> refusal;
  };
  static constexpr size_t kPageSize = 64;
  using Page = std::array<Entry, kPageSize>;
  class Walk;

  const Entry& entry(Value value) const { return (*pages_[value->id / kPageSize])[value->id % kPageSize]; }
  Entry& entry(Value value);
  void grow();
  /// Leaves the types of the outputs in `outputs_`, and stores the rest.
  void work_out(const Node& node);
  bool apply_rule(const Node& node);
  void fold(const Node& node);

  const Graph& graph_;
  const std::vector<Type> arguments_;
  std::vector<std::unique_ptr<Page>> pages_;  // References stay valid as it grows.
  Evaluator evaluator_;
  std::vector<const Type*> inputs_;
  std::vector<Type> outputs_;
  int64_t rules_applied_ = 0;
};

}  // namespace backflow
