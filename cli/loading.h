// From the flags to the library's model and data, with the faults that count as wrong usage.
#pragma once

#include "cli/flags.h"

namespace backflow::cli {

/// Checks that --out can be written, before any time is spent on work that would be lost, and that there is a loss if
/// one is implied.
void check_before_loading(const Flags& flags);

/// That, and then the loading.
LoadedModel load_model(const Flags& flags);

/// For a command that differentiates if there is a loss.
void require_weights(const Flags& flags, const LoadedModel& model);

LoadedModel::Data load_data(const Flags& flags, LoadedModel& model);

ExportOptions export_options(const Flags& flags, const LoadedModel& model);

}  // namespace backflow::cli
