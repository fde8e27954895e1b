// Writing a run down, and taking it up from a checkpoint or from another process.
#pragma once

#include <optional>

#include "train/checkpoint.h"
#include "train/run.h"

namespace backflow {

/// The checkpoints and the logs. Only the first process has any.
class RunRecord {
 public:
  /// The run must outlive this.
  explicit RunRecord(TrainingRun& run) : run_(run) {}

  /// Tries the files, and carries on from the newest checkpoint, if there is one.
  void open();
  /// Carries on from where the first process is. All must call it.
  void join_first_process();

  bool has_checkpoints() const { return folder_.has_value(); }
  bool is_checkpoint_due() const;
  void write_checkpoint();
  /// For a run that ends or is stopped.
  void write_all();

 private:
  TensorMap capture() const;
  void restore(TensorMap tensors);
  void resume_from(Checkpoint checkpoint);
  void require_same_parameters(const TensorMap& saved) const;
  void train_buffers_if_so_does(const data::Metadata& other, const TensorMap& its_tensors);

  TrainingRun& run_;
  std::optional<CheckpointFolder> folder_;
  int64_t saved_step_ = 0;
  double saved_seconds_ = 0;
};

}  // namespace backflow
