#pragma once

#include <vector>

#include "graph/graph.h"

namespace backflow {

/// One operator, lowered into a graph of its own. The graph's arguments and results stand for these blobs.
struct LoneOperator {
  explicit LoneOperator(const Operator& op);

  Graph graph;
  std::vector<std::string_view> reads;
  std::vector<std::string_view> writes;
};

}  // namespace backflow
