// The operators of a net are thin lowerings onto primitives. They need no kernel and no gradient rule of their own.
#pragma once

#include <span>
#include <vector>

#include "graph/primitive.h"

namespace backflow {

/// A lowering's view of an operator. It knows no shapes or types: it builds nodes that ask for them.
class Lowering {
 public:
  Lowering(Graph& target, const Operator& source, ValueList inputs, Value key, std::span<Value> outputs)
      : graph(target), op(source), args(source.arguments), inputs_(inputs), key_(key), outputs_(outputs) {}

  /// An optional input that is left out before a later one is null.
  ValueList inputs() const { return inputs_; }
  size_t input_count() const { return inputs_.size(); }
  bool has_input(size_t i) const { return i < inputs_.size() && inputs_[i]; }
  Value input(size_t i) const { return inputs_[i]; }
  /// For operators that say that they are random.
  Value random_key() const { return key_; }

  size_t output_count() const { return outputs_.size(); }
  bool has_output(size_t i) const { return i < outputs_.size(); }
  /// An output that the operator leaves out is dropped.
  void set(Value value, size_t i = 0) {
    if (has_output(i)) outputs_[i] = value;
  }

  Graph& graph;
  const Operator& op;
  const Args args;

 private:
  ValueList inputs_;
  Value key_;
  std::span<Value> outputs_;
};

struct RetiredFlag;

struct OperatorType {
  std::string_view name;
  std::string_view doc;
  Arity inputs = 1;
  Arity outputs = 1;
  std::string_view arguments;  ///< Their names, separated by spaces. Any other is refused.
  void (*lower)(Lowering&) = nullptr;
  bool (*is_random)(Args) = nullptr;
  const Primitive* primitive = nullptr;  ///< In place of `lower`: one node on the same inputs and outputs.
  const RetiredFlag* retired = nullptr;  ///< One more argument, which only old files hold.
};

using OperatorTable = std::span<const OperatorType>;

}  // namespace backflow
