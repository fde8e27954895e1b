// A large net always has some unit close to a kink, which a difference in many weights at once would cross. This keeps
// runs near one point on the smooth piece that the point lies on. It asks only forward kernels, and no gradient rule.
#pragma once

#include <span>
#include <vector>

#include "graph/evaluator.h"

namespace backflow {

class SamePiece {
 public:
  /// For each node that the run at the point evaluates, in float64.
  void record(const Node& node, std::span<const Blob> inputs, std::span<const Blob> outputs);

  /// Before each run near the point.
  void rewind() { next_ = 0; }
  /// Integers and bools get the values that they had at the point, which fixes the path too. A float that has crossed a
  /// kink goes on as it would have without one. Throws if the run has left the recorded one.
  void amend(const Node& node, std::span<const Blob> inputs, std::span<Blob> outputs);

 private:
  struct Evaluated {
    const Primitive* primitive;
    std::vector<Blob> inputs;
    std::vector<Blob> outputs;
  };

  std::vector<Blob> outputs_along(const Node& node, const Evaluated& centre, std::span<const Blob> inputs,
                                  double share);

  std::vector<Evaluated> record_;
  size_t next_ = 0;
  Evaluator evaluator_{true};
};

}  // namespace backflow
