#pragma once

#include <backflow/train.h>

#include <string>

#include "data/formats.h"
#include "train/batches.h"
#include "train/history.h"
#include "train/run_state.h"

namespace backflow {

/// All that says which run this is, and how far it has come.
struct TrainingRun {
  /// Checks the options against the net and the data. Needs no peer, and touches no file.
  static TrainingRun begin(Net net, Workspace& workspace, const TensorMap& data, TrainOptions options);

  /// Tells the user, once for all processes.
  void notify(const std::string& text) const;

  Net net;  ///< In training mode.
  Workspace& workspace;
  TrainOptions options;  ///< With a `wrt` that is filled in and sorted, and exact names in `no_decay`.
  LabelWeight labels;
  data::Metadata fingerprint;  ///< Only if there are checkpoints or peers.
  RunState state;
  Batches batches;
  History history;
  Progress progress;
};

}  // namespace backflow
