#pragma once

#include <backflow/limits.h>

namespace backflow::cli {

/// Until the guard ends, SIGINT, SIGTERM and SIGHUP cancel what this thread runs, and do not end the process.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Afterwards: if a signal came, ends the process by it, so that a shell or a scheduler sees why.
  static void pass_on();

 private:
  CancelWhen cancel_;
};

}  // namespace backflow::cli
