// The data that `train` reads, and the parameters that it writes.
#pragma once

#include "cli/job.h"

namespace backflow::cli {

struct Datasets {
  TensorMap train;
  TensorMap test;
};

void declare_datasets(Syntax& syntax, Flags& flags);
Datasets load_datasets(Job& job);
void save_parameters(const Job& job, const Datasets& datasets, const std::vector<std::string>& trained);

}  // namespace backflow::cli
