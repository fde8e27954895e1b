#pragma once

#include "cli/flags.h"

namespace backflow::cli {

struct Command {
  const char* name;
  const char* summary;
  void (*declare)(Syntax&, Flags&);
  void (*run)(const Flags&);
};

extern const Command kRunCommand, kGradCommand, kExportCommand, kTrainCommand, kEvalCommand, kPredictCommand,
    kBenchCommand, kCheckCommand, kShowCommand, kOpsCommand;

}  // namespace backflow::cli
