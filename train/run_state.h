// The blobs that a run of training changes, and those that it only reads.
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace backflow {

/// The workspace's tensors of those names.
TensorMap tensors_named(const std::vector<std::string>& names, const Workspace& workspace);

class RunState {
 public:
  /// `net` is in training mode, and `inputs` are those that the data does not feed. The workspace must outlive this.
  RunState(const Net& net, Workspace& workspace, const TensorMap& data, std::vector<std::string> inputs,
           const std::vector<std::string>& trained);

  /// What the net itself hands from step to step, such as running statistics.
  const std::vector<std::string>& handed_on() const { return handed_on_; }
  /// Those, the trained blobs and the optimiser's state.
  TensorMap changing() const;
  void set_changing(const TensorMap& tensors);
  /// The other inputs.
  TensorMap fixed() const { return tensors_named(fixed_, workspace_); }
  /// Counts some of the fixed blobs as trained.
  void unfix(const std::vector<std::string>& names);

  /// Among what changing() gave: a weight that is no longer finite or, failing that, such state of the optimiser.
  std::optional<std::string> spoilt_blob(const TensorMap& tensors) const;

 private:
  std::vector<std::string> changing_names() const;

  Workspace& workspace_;
  std::vector<std::string> handed_on_;
  std::set<std::string> changing_;  // without the optimiser's state, which appears with the first step
  std::vector<std::string> fixed_;
  std::set<std::string> must_stay_finite_;  // A mask may hold infinities from the start.
};

}  // namespace backflow
