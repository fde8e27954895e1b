#pragma once

#include <backflow/train.h>

#include <functional>
#include <string>

#include "train/run_state.h"

namespace backflow {

/// Stops a run whose weights are no longer finite. A gradient can be NaN where the loss is finite, and a fused step
/// never holds its gradients to look at. So now and then the state is checked and kept, and a run that has gone wrong
/// is replayed from there, to find the step that did it.
class FiniteGuard {
 public:
  struct Replay {
    std::function<void(int64_t step)> take;
    /// Throws `fault`, with its origin in that step, which the state is ready for.
    std::function<void(int64_t step, const std::string& fault)> blame;
  };

  /// Both must outlive the guard.
  FiniteGuard(RunState& state, const Progress& progress) : state_(state), progress_(progress) {}

  /// Starts keeping copies. Without them an error names only the weight.
  void allow(Replay replay);
  void after_step();
  /// Throws if the state is spoilt. After a replay the workspace is as it was before the step that spoilt it.
  void check();

 private:
  void keep_copy();
  void blame_spoiling_step(std::string spoilt);

  RunState& state_;
  const Progress& progress_;
  Replay replay_;
  TensorMap copy_;
  int64_t copy_step_ = 0;
  double next_copy_ = 0;  // in the run's seconds
};

}  // namespace backflow
