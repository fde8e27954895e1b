#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "passes/types.h"

namespace backflow {

/// A smaller tensor is not worth moving or repeating a node for.
inline constexpr int64_t kLargeTensorBytes = int64_t{256} << 10;
/// A run that holds less stays in the cache, whatever its order.
inline constexpr int64_t kLargeRunBytes = int64_t{8} << 20;

/// The bytes of a tensor of static type, and else 0.
int64_t bytes_of(const Type& type);
/// Whether the nodes of the top block make so much in all that its peak could matter.
bool makes_much(const Graph& graph, const Types& types);
/// Whether the node has no effect but its outputs, on any run, so that it may run at another time or twice.
bool is_movable(const Node& node, const Types& types);

/// When the memory of each value of the top block is taken and read, by the positions of that block's nodes. A view
/// stands for its source, and a node for all that is in its regions.
class Lifetimes {
 public:
  struct Memory {
    int64_t bytes = 0;         ///< 0 where it is not known, or not the run's own.
    int made_at = -1;          ///< -1 for an argument.
    std::vector<int> reads;    ///< Rising, and distinct. A result is read behind the last node.
    bool is_for_end = false;   ///< It is a result, or an update reads it.
    bool is_captured = false;  ///< A region reads it.
  };

  Lifetimes(const Graph& graph, const Types& types);

  bool is_view(const Node& node) const { return sources_[node.output()->id] != node.output(); }
  /// The value whose memory this one has.
  Value source(Value value) const { return sources_[value->id]; }
  const Memory& operator[](Value value) const { return memories_[source(value)->id]; }
  /// The values of the top block that the node at this position reads.
  std::span<const Value> read_at(int position) const { return read_at_[position]; }

  /// By position: the bytes that are held while that node runs, with or without what is kept for the end.
  std::vector<int64_t> held(bool with_end) const;

 private:
  std::vector<Value> sources_;    // by value
  std::vector<Memory> memories_;  // by value
  std::vector<std::vector<Value>> read_at_;
};

}  // namespace backflow
