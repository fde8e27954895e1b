// Running a recording in place of its function, with no name looked up and nothing allocated but the results.
#pragma once

#include "exec/executable.h"
#include "trace/recording.h"

namespace backflow::detail {

class CompiledRecording {
 public:
  /// The recording must outlive it.
  CompiledRecording(const Recording& recording, int threads);

  /// Stores what the function changes, and lets `read` take its result.
  void run(const NestWriter& arguments, const ResultReader& read) const;
  Flat run(const Flat& arguments) const;

 private:
  const Recording& recording_;
  const Executable executable_;
  // Where the executable takes each, or -1 if it does not read it.
  std::vector<int> argument_places_;
  std::vector<int> parameter_places_;
  int key_place_;
};

/// Traces, compiles and runs.
Flat run_once(const FlatFunction& f, const Flat& arguments);

}  // namespace backflow::detail
