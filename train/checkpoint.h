// The folder of a run's checkpoints. docs/training.md states their format.
#pragma once

#include <functional>
#include <optional>

#include "data/formats.h"

namespace backflow {

struct Checkpoint {
  std::string path;
  data::Metadata texts;
  TensorMap tensors;
};

class CheckpointFolder {
 public:
  /// Makes the folder if need be, and locks it until the end. Throws if another run has it.
  explicit CheckpointFolder(std::string path);
  CheckpointFolder(const CheckpointFolder&) = delete;
  CheckpointFolder& operator=(const CheckpointFolder&) = delete;
  ~CheckpointFolder();

  bool is_empty() const { return steps().empty(); }

  /// The newest that is whole; `warn` is told of each damaged one. Throws if there are only damaged ones, or if a
  /// later version wrote it.
  std::optional<Checkpoint> newest(const std::function<void(const std::string&)>& warn);

  /// Only when the new one is safe on the disk does it remove those before the previous one.
  void write(int64_t step, data::Metadata texts, const TensorMap& tensors);

 private:
  std::vector<int64_t> steps() const;
  std::string file_for(int64_t step) const;
  void remove_unfinished_files() const;

  std::string path_;
  bool was_made_ = false;
  int descriptor_ = -1;
  int64_t last_good_ = -1;
};

}  // namespace backflow
