// Finds the nodes of attention, and of its gradient, around a Softmax.
#pragma once

#include <optional>
#include <vector>

#include "ops/primitives.h"
#include "passes/attention/views.h"

namespace backflow::attention {

/// An input of a node, or the result of a MatMul. It is read when it is needed, since a rewrite may come between.
struct Port {
  static constexpr size_t kResult = 2;

  explicit operator bool() const { return node != nullptr; }
  Value value() const { return index == kResult ? node->output() : node->inputs[index]; }

  const Node* node = nullptr;
  size_t index = 0;
  bool transposed = false;  ///< Of a MatMul's: its queries or keys are columns.
};

/// How many matrices a MatMul has there, how many queries or keys each has, and how wide those are.
Shape matrices_shape(const Types& types, Port port);
/// Turns views of the port's value into views of that shape.
std::vector<View> as_matrices(const Types& types, Port port, std::vector<View> views);

/// A node between the product of q and k and the Softmax: a scaling, a sum or a Select.
struct ScoreStep {
  bool hides() const { return node->is(kSelect); }

  const Node* node;
  size_t scores;      ///< Which input they are.
  double factor = 0;  ///< Of a scaling.
};

struct Pattern {
  int64_t rows = 0, queries = 0, keys = 0;  ///< Of the scores: `rows` counts those of all heads.
  Port q, k, v;
  std::vector<ScoreStep> steps;
  double scale = 1;  ///< Of all steps.
  Shape masked;      ///< The shape of the scores where they meet masks.
  bool guarded = false;
  const Node* dropout = nullptr;  ///< A DropoutMask.

  // Any of these may be missing. `dy` belongs to the first node of the gradient.
  Port y, dy, dq, dk, dv;
  double dq_scale = 1, dk_scale = 1;
  Value score_gradient;  ///< If something else reads it too, as the gradient of a bias does.
};

/// Gives nothing unless the pattern's nodes are all that read the scores and the weights, so that neither is stored.
std::optional<Pattern> match(const Types& types, const Readers& readers, const Node& softmax);

}  // namespace backflow::attention
