// The data that `train`, `eval` and `predict` read.
#pragma once

#include "cli/job.h"

namespace backflow::cli {

struct Datasets {
  TensorMap train;
  TensorMap test;
};

/// --data and --per-example.
void declare_data(Syntax& syntax, Flags& flags);
/// Those, and the flags that only `train` has for its data and its result.
void declare_datasets(Syntax& syntax, Flags& flags);

/// With --resume, those in the newest checkpoint. All processes must ask.
Encodings encodings_of_resumed_run(const Checkpoints& checkpoints, const Peers& peers);

/// Throws if the job's net does not read one of the blobs.
Datasets load_datasets(Job& job);
/// For commands that use trained weights, whose classes may have had other numbers.
void warn_of_unsaved_classes(const Job& job);

}  // namespace backflow::cli
