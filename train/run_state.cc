#include "train/run_state.h"

#include "controlflow/dataflow.h"
#include "runtime/reserved.h"
#include "train/non_finite.h"

namespace backflow {

TensorMap tensors_named(const std::vector<std::string>& names, const Workspace& workspace) {
  TensorMap tensors;
  for (const std::string& name : names) {
    const Blob* blob = workspace.find(name);
    if (blob != nullptr && blob->is_tensor()) tensors[name] = blob->tensor();
  }
  return tensors;
}

RunState::RunState(const Net& net, Workspace& workspace, const TensorMap& data, std::vector<std::string> inputs,
                   const std::vector<std::string>& trained)
    : workspace_(workspace),
      handed_on_(state_blobs(net)),
      changing_(trained.begin(), trained.end()),
      fixed_(std::move(inputs)) {
  std::erase_if(handed_on_, [&](const std::string& name) { return data.contains(name); });
  unfix(handed_on_);
  for (const auto& [name, tensor] : tensors_named({changing_.begin(), changing_.end()}, workspace_)) {
    if (is_finite(tensor)) must_stay_finite_.insert(name);
  }
}

std::vector<std::string> RunState::changing_names() const {
  std::vector<std::string> names(changing_.begin(), changing_.end());
  for (std::string& name : workspace_.names()) {
    if (name.starts_with(reserved::kOptimizerState)) names.push_back(std::move(name));
  }
  return names;
}

TensorMap RunState::changing() const { return tensors_named(changing_names(), workspace_); }

void RunState::set_changing(const TensorMap& tensors) {
  for (const std::string& name : changing_names()) workspace_.erase(name);
  workspace_.set(tensors);
}

void RunState::unfix(const std::vector<std::string>& names) {
  changing_.insert(names.begin(), names.end());
  std::erase_if(fixed_, [&](const std::string& name) { return changing_.contains(name); });
}

std::optional<std::string> RunState::spoilt_blob(const TensorMap& tensors) const {
  std::optional<std::string> found;
  for (const auto& [name, tensor] : tensors) {
    const bool is_weight = must_stay_finite_.contains(name);
    if (!(is_weight || name.starts_with(reserved::kOptimizerState)) || is_finite(tensor)) continue;
    found = name;
    if (is_weight) break;
  }
  return found;
}

}  // namespace backflow
