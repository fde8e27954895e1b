// A program in SSA form, with nested regions. Differentiating and rewriting happen here.
#pragma once

#include <backflow/net.h>

#include <deque>
#include <initializer_list>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/args.h"
#include "graph/scope.h"

namespace backflow {

class Graph;
struct Block;
struct Node;
struct Primitive;

/// A handle to something that is defined once: an output of a node, or an argument of a block.
class Value {
 public:
  struct Definition {
    Node* node;  ///< Null for an argument.
    Block* block;
    int id;                 ///< Dense, so that tables about values can be vectors.
    int index;              ///< Among the node's outputs or the block's arguments.
    std::string_view name;  ///< The blob that holds it in the user's net, if one does.
  };

  Value() = default;
  explicit Value(Definition* definition) : definition_(definition) {}

  explicit operator bool() const { return definition_ != nullptr; }
  bool operator==(const Value&) const = default;
  Definition* operator->() const { return definition_; }

  Graph& graph() const;
  /// The defining node if it applies `primitive`, or null.
  Node* made_by(const Primitive& primitive) const;

 private:
  Definition* definition_ = nullptr;
};

using Values = std::pmr::vector<Value>;

/// A view of values, for parameters: takes a vector or a braced list.
struct ValueList : std::span<const Value> {
  using span::span;
  ValueList(std::span<const Value> values) : span(values) {}
  ValueList(const std::initializer_list<Value>& values) : span(values.begin(), values.size()) {}
};

/// Nodes in order. They may read what is defined before them, here or in an enclosing block.
struct Block {
  Graph* graph;
  Node* owner;  ///< Null at the top.
  int id;
  Values arguments;
  std::pmr::vector<Node*> nodes;
  Values results;
};

struct Node {
  Node(const Primitive& applied, const Arguments& settings, const Operator* source, const Scope& within,
       std::pmr::memory_resource* arena)
      : primitive(&applied),
        arguments(settings),
        inputs(arena),
        outputs(arena),
        regions(arena),
        origin(source),
        scope(&within) {}

  bool is(const Primitive& other) const { return primitive == &other; }
  Args args() const { return arguments; }
  Value output() const { return outputs[0]; }

  const Primitive* primitive;
  const Arguments& arguments;  ///< Immutable, because a constant may have readers that a rewrite does not know of.
  Values inputs;
  Values outputs;
  std::pmr::vector<Block*> regions;
  const Operator* origin;  ///< The user's operator that this node serves, for messages.
  const Scope* scope;      ///< In its graph's trie.
};

/// Owns its blocks, nodes, values and scopes. Names and origins point into the net that it came from, which must
/// outlive it.
class Graph {
 public:
  /// Until the guard ends, new nodes have this scope. Throws if it is another graph's.
  class InScope {
   public:
    InScope(Graph& graph, const Scope& scope);
    InScope(const InScope&) = delete;
    InScope& operator=(const InScope&) = delete;
    ~InScope() { graph_.scope_ = scope_; }

   private:
    Graph& graph_;
    const Scope* scope_;
  };

  /// Until the guard ends, new nodes go to the end of `block`.
  class Appending {
   public:
    /// They have the same origin and scope as before.
    explicit Appending(Block& block);
    /// They serve this operator, if any, and have its scope.
    Appending(Block& block, const Operator* origin);
    /// They have the origin and the scope of the node that they replace or reverse.
    Appending(Block& block, const Node& model);
    Appending(const Appending&) = delete;
    Appending& operator=(const Appending&) = delete;
    ~Appending();

   private:
    Appending(Block& block, const Operator* origin, const Scope& scope);

    InScope in_scope_;
    Graph& graph_;
    Block* block_;
    const Operator* origin_;
  };

  Graph();
  /// A copy of all that the top block holds, with scopes of its own.
  Graph(const Graph& other);
  Graph& operator=(const Graph&) = delete;

  Block& top() { return blocks_.front(); }
  const Block& top() const { return blocks_.front(); }
  const Block& block(int id) const { return blocks_[id]; }
  Block& current_block() { return *current_; }
  ScopeTrie& scopes() { return scopes_; }
  const ScopeTrie& scopes() const { return scopes_; }
  const Scope& current_scope() const { return *scope_; }
  int value_count() const { return value_count_; }
  int block_count() const { return static_cast<int>(blocks_.size()); }

  Node& add(const Primitive& primitive, ValueList inputs, Arguments arguments = {}, size_t output_count = 1);
  Value add_output(Node& node, Block& block);
  Value add_argument(Block& block);
  Block& add_region(Node& owner);
  /// A block that belongs to no node.
  Block& add_block();

 private:
  Value define(Node* node, Block& block, Values& list);

  // A node lies next to its values, which every walk reads. Neither owns anything outside the arena, so neither is
  // ever destroyed.
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::polymorphic_allocator<> allocator_{&arena_};
  std::pmr::deque<Block> blocks_{&arena_};
  std::pmr::deque<Arguments> arguments_{1, &arena_};  // The first is empty, and serves most nodes.
  int value_count_ = 0;
  ScopeTrie scopes_;
  Block* current_;
  const Operator* origin_ = nullptr;
  const Scope* scope_ = &scopes_.root();
};

inline Graph& Value::graph() const { return *definition_->block->graph; }

inline Node* Value::made_by(const Primitive& primitive) const {
  Node* node = definition_->node;
  return node != nullptr && node->is(primitive) ? node : nullptr;
}

/// Adds a node with one output to the graph of its inputs, of which there must be at least one.
inline Value emit(const Primitive& primitive, ValueList inputs, Arguments arguments = {}) {
  return inputs[0].graph().add(primitive, inputs, std::move(arguments)).output();
}

/// Calls `visit(node)` for every node of a block and of its regions, each before the nodes inside it.
template <class Visit>
void for_each_node(const Block& block, const Visit& visit) {
  for (Node* node : block.nodes) {
    visit(*node);
    for (const Block* region : node->regions) for_each_node(*region, visit);
  }
}

/// Moves a node to the end of a block.
void append_node(Block& block, Node& node);

/// By value: how often it is read, as an input or as a block's result.
std::vector<int> count_uses(const Graph& graph);

/// Throws unless every value is defined before it is read, and every node has the inputs and outputs it should.
void verify(const Graph& graph);

/// One line for each node, with values numbered in order: `%2 = Mul(%0, %1)`, and then any scope: `in Net/Linear[fc]`.
std::string to_string(const Graph& graph);

}  // namespace backflow
