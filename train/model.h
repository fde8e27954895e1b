// What training needs to know about a net and its parameters.
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

#include <string>
#include <vector>

namespace backflow {

/// Calls `visit` on every operator, in every subnet, parents first.
template <class AnyNet, class Visit>
void for_each_operator(AnyNet& net, const Visit& visit) {
  for (auto& op : net.operators) {
    visit(op);
    for (auto& argument : op.arguments) {
      if (auto* subnet = argument.net()) for_each_operator(*subnet, visit);
    }
  }
}

/// The names of the float parameters, other than normalisation statistics and the weights of a loss.
std::vector<std::string> trained_by_default(const Net& net, const TensorMap& parameters);

/// Lists among the net's inputs those of `names` that the workspace holds, so that differentiate() gives zeros for
/// one that the net never reads, and still refuses a misspelt name.
void declare_inputs(Net& net, const Workspace& workspace, const std::vector<std::string>& names);

/// Turns dropout off, and makes normalisation use its stored statistics.
Net in_evaluation_mode(Net net);

/// A net that sets each of the parameters.
Net init_net(const TensorMap& parameters);

}  // namespace backflow
