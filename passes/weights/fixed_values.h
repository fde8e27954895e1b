// The values of a graph that are the same in every run, since they come of weights that the program never writes.
#pragma once

#include <functional>
#include <vector>

#include "passes/types.h"

namespace backflow {

/// What a plan may assume of the arguments of its graph.
struct FixedInputs {
  enum class Holding : uint8_t {
    kNone,    ///< It may change between runs.
    kShared,  ///< A weight that others hold too.
    kSole,    ///< A weight whose memory is freed if a plan needs it only in another order.
  };

  std::vector<Holding> holdings;  ///< By argument.
  /// Works out the fixed values, and puts constants in their place. Keeps the types.
  std::function<void(Graph&, Types&)> run_prologue;
};

class FixedValues {
 public:
  FixedValues(const Graph& graph, const Types& types, const FixedInputs& inputs);

  bool is_fixed(Value value) const { return kind(value) != Kind::kVarying; }
  /// Fixed, and not only a constant of the graph.
  bool comes_of_weights(Value value) const { return kind(value) == Kind::kOfWeights; }
  /// For a node that is newer than this table, once it has its types.
  void add(const Node& node);

 private:
  enum class Kind : uint8_t { kVarying, kConstant, kOfWeights };

  Kind kind(Value value) const;
  bool can_run_early(const Node& node) const;

  const Types& types_;
  std::vector<Kind> kinds_;  // by value
};

/// Folds fixed factors and terms for each channel, such as a normalisation's, into the fixed filter or matrix before
/// them.
void fold_into_weights(Graph& graph, Types& types, const FixedInputs& inputs);
/// Has products read their fixed matrices packed.
void pack_weights(Graph& graph, Types& types, const FixedInputs& inputs);

}  // namespace backflow
