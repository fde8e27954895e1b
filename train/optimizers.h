#pragma once

#include <backflow/train.h>

#include <string>
#include <vector>

namespace backflow {

/// The optimiser's apply(), but that the weights of `no_decay` have no weight decay.
Net apply_optimizer(const Optimizer& optimizer, Net net, const std::vector<Gradient>& gradients,
                    const UpdateOptions& options, const std::vector<std::string>& no_decay);

}  // namespace backflow
