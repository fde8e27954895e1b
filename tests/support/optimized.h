#pragma once

#include <string>
#include <vector>

#include "controlflow/lift.h"
#include "passes/passes.h"

namespace backflow::test {

/// The graph of a net, which must outlive it, after all passes. Each is verified.
class Optimized {
 public:
  Optimized(const Net& net, const TensorMap& inputs, const std::vector<std::string>& results)
      : lifted_(net, names_of(inputs), results), types_(lifted_.graph, types_of(inputs)) {
    optimize(lifted_.graph, types_, verify);
  }

  const Graph& graph() const { return lifted_.graph; }
  const Types& types() const { return types_; }

 private:
  const std::vector<std::string>& names_of(const TensorMap& inputs) {
    for (const auto& [name, tensor] : inputs) names_.push_back(name);
    return names_;
  }
  static std::vector<Type> types_of(const TensorMap& inputs) {
    std::vector<Type> types;
    for (const auto& [name, tensor] : inputs) types.push_back(Type::of(tensor));
    return types;
  }

  std::vector<std::string> names_;
  Lifted lifted_;
  Types types_;
};

}  // namespace backflow::test
