#include "jobs/job.h"

#include <backflow/io.h>

#include <algorithm>

#include "controlflow/dataflow.h"
#include "runtime/fail.h"
#include "train/run_state.h"

namespace backflow {

std::vector<std::string> detail::Job::trained() const {
  const TrainOptions& training = options.training;
  TensorMap candidates = parameters;
  if (!training.wrt.empty()) candidates.insert(fed.begin(), fed.end());
  std::vector<std::string> frozen = options.freeze;
  if (!frozen.empty())
    std::erase_if(frozen,
                  [constants = float_constants(net)](const std::string& word) { return constants.contains(word); });
  std::vector<std::string> names = choose_parameters(net, candidates, training.wrt, frozen);
  const auto drop = [&](const std::string& name) {
    if (std::ranges::find(training.wrt, name) == training.wrt.end()) std::erase(names, name);
  };
  for (const Loss& loss : training.losses) drop(loss.seed);
  drop(options.target);
  if (names.empty()) fail("the model has no float parameter to train; say with --wrt what to differentiate by");
  return names;
}

TensorMap detail::Job::weights_with(const std::vector<std::string>& others) const {
  TensorMap tensors;
  for (const auto& [name, initial] : parameters) tensors[name] = workspace.tensor(name);
  for (const std::string& name : others) tensors[name] = workspace.tensor(name);
  return tensors;
}

TensorMap detail::Job::with_encodings(TensorMap weights) const {
  store_encodings(known_encodings, weights);  // So that they are replaced, even by none.
  store_encodings(encodings, weights);
  return weights;
}

Net detail::Job::hand_over(Net runner, const std::vector<std::string>& trained) {
  for (const std::vector<std::string>& changing : {trained, state_blobs(runner)}) {
    for (const std::string& name : changing) {
      parameters.erase(name);
      if (workspace.has(name)) runner.initializers.erase(name);
    }
  }
  for (const auto& [name, value] : tensors_named(free_inputs(runner), workspace)) {
    if (!parameters.contains(name) || fed.contains(name) || !is_float(value.dtype())) continue;
    runner.initializers[name] = value;
    workspace.erase(name);
  }
  parameters.clear();
  fed.clear();
  net.initializers.clear();
  if (plain_net) plain_net->initializers.clear();
  return runner;
}

void detail::Job::notify(const std::string& text) const {
  if (options.training.on_notice) options.training.on_notice(text);
}

void detail::Job::warn(const std::string& text) const {
  if (options.training.on_warning) options.training.on_warning(text);
}

void detail::Job::warn_of_unsaved_classes() const {
  for (const auto& [blob, encoding] : encodings) {
    if (encoding.classes.empty() || known_encodings.contains(blob)) continue;
    warn(fmt::format("the weights hold no class names for {}, so this table's {} are numbered in sorted order",
                     quote(blob), encoding.classes.size()));
  }
}

Net& LoadedModel::net() { return job_->net; }
Workspace& LoadedModel::workspace() { return job_->workspace; }
TensorMap LoadedModel::parameters() const { return job_->weights_with(job_->updated); }
std::vector<std::string> LoadedModel::trained() const { return job_->trained(); }

NetOutline LoadedModel::outline() const {
  return NetOutline(job_->net, job_->parameters, tensors_named(job_->workspace.names(), job_->workspace));
}

}  // namespace backflow
