// What a picture shows of a net. A backward pass is mostly plumbing, so it is folded into one node for each forward
// operator, with only gradients on the edges:
//
//   a = Mul(g, w);  s = Shape(x);  x_grad = SumTo(a, s)    =>    g -> [Mul gradient] -> x_grad
#pragma once

#include <set>

#include "plot/outline.h"

namespace backflow {

struct Folded {
  /// The net and its outline must outlive it. A backward primitive belongs to the forward operator that has its name.
  Folded(const Net& net, const Outline& outline);

  struct Edge {
    const Operator* from;  ///< Null for an input.
    const Operator* to;    ///< Null for an output.
    std::string blob;
    std::string type;
  };

  /// Of the operators that are shown. Each may stand for others.
  std::map<const Operator*, std::string> labels;
  /// Those of them that are only a box around their subnets.
  std::set<const Operator*> boxes;
  /// In the order of their readers, with the outputs last.
  std::vector<Edge> edges;
};

/// Gives each forward operator without subnets a name of its own, which differentiate() passes on to its gradient.
Net with_distinct_names(Net net);

}  // namespace backflow
