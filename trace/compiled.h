// Running a recording in place of its function, with no name looked up and nothing allocated but the results.
#pragma once

#include "exec/executable.h"
#include "trace/recording.h"

namespace backflow::detail {

class CompiledRecording {
 public:
  /// The recording must outlive it.
  CompiledRecording(const Recording& recording, int threads);

  /// Runs it, and stores what the function changes. The result can be read for as long as this lives.
  class Call {
    Executable::Run run_;

   public:
    Call(const CompiledRecording& compiled, const NestWriter& arguments)
        : run_(compiled.executable_), result(compiled.recording_.result, compiled.execute(run_, arguments)) {}

    NestReader result;
  };

  Flat run(const Flat& arguments) const;

 private:
  Blob* execute(Executable::Run& run, const NestWriter& arguments) const;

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
