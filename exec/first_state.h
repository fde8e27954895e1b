#pragma once

#include <backflow/workspace.h>

#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace backflow {

/// An optimiser's state is unset before its first step, and then counts as zeros. If it is given those zeros first, the
/// plan of that step serves all later ones.
class FirstState {
 public:
  FirstState() = default;
  /// The program's inputs are the graph's arguments that are read, and `stores` name its results.
  FirstState(const Graph& graph, std::span<const std::string> stores);

  /// Whether all of the state is unset, and none of its weights. Any other mix means more than zeros.
  bool is_due(std::span<const Blob* const> inputs) const;
  void set(Workspace& workspace, std::span<const Blob* const> inputs, std::span<Blob* const> stores) const;
  void unset(Workspace& workspace, std::span<Blob* const> stores) const;

 private:
  struct Part {
    int input;
    int store;
    int weight;  ///< The input that it is shaped like, or -1 for a count of steps.
  };

  std::vector<Part> parts_;
};

}  // namespace backflow
