// What `train --out` writes.
#pragma once

#include "cli/datasets.h"

namespace backflow::cli {

/// Throws now, and not when the training is over, if --out cannot hold the result.
void check_savable(const Job& job, const Datasets& datasets);

void save_parameters(const Job& job, const Datasets& datasets, const std::vector<std::string>& trained);

}  // namespace backflow::cli
