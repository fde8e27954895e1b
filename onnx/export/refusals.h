#pragma once

#include <string>
#include <vector>

#include "passes/types.h"

namespace backflow::onnx_export {

/// Why the type rule of a node refuses inputs whose types are all known. Empty if it does not.
std::string type_error(const Node& node, const Types& types);

/// Collects what cannot be exported, by the user's operator, so that one error tells of all of it.
class Refusals {
 public:
  void add(const Node& node, std::string_view reason);
  /// Adds the nodes that have no rule, and those at which an element type or a rank is lost.
  void inspect(const Graph& graph, const Types& types);
  void throw_if_any() const;

 private:
  std::vector<std::string> lines_;
};

}  // namespace backflow::onnx_export
