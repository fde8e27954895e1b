// Keeping what a command writes apart from what it reads.
#pragma once

#include "cli/flags.h"

namespace backflow::cli {

/// Throws if a file that the command would write is one that it reads, however the two are spelt. Only a newer
/// version of the same thing may replace one: trained weights, a net from `grad` or `export`, or arrays from `run`.
void refuse_replacing_inputs(std::string_view command, const Flags& flags);

}  // namespace backflow::cli
