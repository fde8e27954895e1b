#pragma once

#include "cli/flags.h"

namespace backflow::cli {

void run_command(const Flags& flags);
void grad_command(const Flags& flags);
void train_command(const Flags& flags);
void bench_command(const Flags& flags);
void check_command(const Flags& flags);
void ops_command(const Flags& flags);

}  // namespace backflow::cli
