// An ONNX graph in the making. It is free of protobuf, and names nothing until it is written.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"
#include "graph/type.h"

namespace backflow::onnx_export {

class Builder;
struct Body;
struct Step;

/// An ONNX value: a tensor, or a sequence of them. A null one stands for an optional input that is left out.
class Wire {
 public:
  struct Definition {
    Builder* builder;
    int id;
    DType dtype;
    Step* step = nullptr;  ///< That makes it, or whose body takes it. Null for an input of the graph.
    int index = 0;
    bool is_argument = false;
    bool is_sequence = false;
    std::optional<Shape> shape;  ///< To declare, where it enters or leaves a body.
    std::string_view name;       ///< The blob that it stands for, if any.
    Definition* twin = nullptr;  ///< What it has turned out to be the same as.
  };

  Wire() = default;
  explicit Wire(Definition* definition) : definition_(definition) {}

  explicit operator bool() const { return definition_ != nullptr; }
  bool operator==(const Wire& other) const { return operator->() == other.operator->(); }
  Definition* operator->() const {
    Definition* definition = definition_;
    while (definition != nullptr && definition->twin != nullptr) definition = definition->twin;
    return definition;
  }
  Builder& builder() const { return *definition_->builder; }
  /// Its value if it is a Constant, or null.
  const Tensor* constant() const;

 private:
  Definition* definition_ = nullptr;
};

using Wires = std::vector<Wire>;

/// An ONNX node.
struct Step {
  std::string_view type;
  Wires inputs;
  Arguments attributes;
  Wires outputs;
  std::vector<Body*> bodies;
  const Node* source;  ///< What it was made for. It gives the scope.
  std::string label;   ///< For its name, in place of its type.
};

/// An ONNX graph: the top one, a branch, or the body of a loop.
struct Body {
  Body* parent;
  Wires arguments;
  std::vector<Step*> steps;
  Wires results;
  std::unordered_multimap<size_t, Step*> by_work;
};

class Builder {
 public:
  /// Until the guard ends, new steps go to the end of `body`.
  class Inside {
   public:
    Inside(Builder& build, Body& body) : build_(build), outer_(std::exchange(build.current_, &body)) {}
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;
    ~Inside() { build_.current_ = outer_; }

   private:
    Builder& build_;
    Body* outer_;
  };

  /// What one trip of a loop gives. A scanned wire that declares its shape keeps it when there are no trips.
  struct Trip {
    Wire go_on;  ///< Null for true.
    Wires carries;
    Wires scanned;
  };

  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Body& top() { return bodies_.front(); }
  Body& current() { return *current_; }
  int wire_count() const { return static_cast<int>(wires_.size()); }

  /// Adds a step with outputs of these element types, unless the same is at hand. `type` must outlive the builder.
  Wires add(std::string_view type, Wires inputs, Arguments attributes, const std::vector<DType>& dtypes);
  /// An input of the top graph. It is listed there only once the caller adds it to the arguments.
  Wire input(DType dtype) { return add_wire({.dtype = dtype, .is_argument = true}); }

  Wire constant(Tensor value);
  Wire scalar(DType dtype, double value) { return constant(Tensor::full(dtype, {}, value)); }
  Wire integer(int64_t value) { return constant(Tensor::scalar(value)); }
  Wire integers(const std::vector<int64_t>& values) { return constant(Tensor::from({std::ssize(values)}, values)); }

  /// An If on a bool scalar.
  Wires branch(Wire condition, const std::function<Wires()>& then_body, const std::function<Wires()>& else_body);
  /// The same in three parts, for an If that is filled bit by bit. It must be placed before an output is read.
  Step& start_branch(Wire condition);
  void place(Step& step) { step.bodies[0]->parent->steps.push_back(&step); }
  Wire add_result(Step& branch, Wire if_true, Wire if_false);

  /// A Loop. `count` or `condition` may be null. Gives the last carries, and then the stacks of what was scanned.
  /// A carry that no trip changes is dropped, since ONNX Runtime would copy it on each.
  Wires loop(Wire count, Wire condition, const Wires& initial,
             const std::function<Trip(Wire index, const Wires& carries)>& trip);

  const Node* source = nullptr;  ///< Of new steps.

 private:
  Wire add_wire(Wire::Definition definition);
  Wire add_output(Step& step, DType dtype, bool is_sequence);
  Body& add_body(Step& step);

  std::deque<Wire::Definition> wires_;
  std::deque<Step> steps_;
  std::deque<Body> bodies_{1};
  Body* current_ = &bodies_.front();
};

/// Removes the steps, branch outputs and carries that no result of the top graph depends on.
/// Returns, by id, which wires are still read.
std::vector<bool> prune(Builder& build);

}  // namespace backflow::onnx_export
