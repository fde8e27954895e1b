// The backward sweep: builds the backward pass of a graph, in SSA, beside it.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace backflow {

struct BackwardPass {
  /// Each run of the forward `region` pushes `fields` onto `tape`, which belongs to the block around the region.
  struct Recording {
    const Block* region;
    Value tape;
    std::vector<Value> fields;
  };
  /// What a backward value is to the forward value `of`, which decides its name.
  struct Role {
    enum Kind : uint8_t { kNone, kGradient, kPart, kCopy };
    Kind kind = kNone;
    int part = 0;
    Value of;
  };

  /// Apart from its own values it reads only those of the forward top block. Its results are the dense gradients.
  Block* block;
  int forward_block_count;
  std::vector<Recording> recordings;
  std::vector<Role> roles;  ///< By value.
};

/// A null seed stands for ones. All values given belong to the graph's top block.
BackwardPass sweep_backward(Graph& graph, ValueList losses, ValueList seeds, ValueList sources);

}  // namespace backflow
