// --profile and --trace.
#pragma once

#include <functional>
#include <string>

#include "cli/parser.h"

namespace backflow::cli {

struct Profiling {
  void declare(Syntax& syntax);
  /// Does the work, and then reports what the flags ask for.
  void around(const std::function<void()>& work) const;

  bool wants_table = false;
  std::string trace_file;
};

}  // namespace backflow::cli
