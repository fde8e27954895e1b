// Building nets, and looking at their plans.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "passes/memory/lifetimes.h"
#include "tests/support/nets.h"
#include "tests/support/optimized.h"

namespace backflow::test {

inline void add(Net& net, const char* type, std::vector<std::string> in, std::vector<std::string> out,
                Arguments arguments = {}) {
  net.add(type, std::move(in), std::move(out), std::move(arguments)).domain = "backflow";
}

inline void add_onnx(Net& net, const char* type, std::vector<std::string> in, std::vector<std::string> out,
                     Arguments arguments = {}) {
  Operator& op = net.add(type, std::move(in), std::move(out), std::move(arguments));
  op.domain = "onnx";
  op.version = 20;
}

/// Returns the name of its blob.
inline std::string add_integers(Net& net, const std::vector<int64_t>& values) {
  const std::string name = "integers" + std::to_string(net.operators.size());
  add(net, "Constant", {}, {name}, {{"value", ints(values)}});
  return name;
}

struct Planned {
  std::map<std::string, int> steps;  ///< By primitive, in the top block.
  int64_t peak = 0;                  ///< As if no step wrote over its input.
  int64_t made = 0;                  ///< The bytes of all their outputs.
};

inline Planned planned(const Net& net, const TensorMap& inputs, const std::vector<std::string>& results) {
  const Optimized optimized(net, inputs, results);
  const Lifetimes lifetimes(optimized.graph(), optimized.types());
  Planned plan{.peak = std::ranges::max(lifetimes.held(true))};
  for (const Node* node : optimized.graph().top().nodes) {
    ++plan.steps[std::string(node->primitive->name)];
    for (const Value output : node->outputs) plan.made += lifetimes.is_view(*node) ? 0 : lifetimes[output].bytes;
  }
  return plan;
}

}  // namespace backflow::test
