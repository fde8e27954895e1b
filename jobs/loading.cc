// From a net and the options to a workspace that is ready for any job.
#include <backflow/io.h>
#include <backflow/program.h>

#include <algorithm>
#include <set>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "data/formats.h"
#include "jobs/job.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "runtime/provenance.h"
#include "runtime/reserved.h"
#include "train/checkpoint.h"
#include "train/model.h"
#include "train/peers.h"
#include "train/run_state.h"
#include "train/ties.h"

namespace backflow {
namespace {

// A model with initializers would run on its old weights, as if nothing were wrong.
void check_weights_are_read(const detail::Job& job, const TensorMap& weights) {
  std::set<std::string> read;
  for_each_operator(job.net, [&](const Operator& op) { read.insert(op.inputs.begin(), op.inputs.end()); });
  std::vector<std::string> unread;
  bool any_is_read = false;
  for (const auto& [name, tensor] : weights) {
    if (is_reserved(name)) continue;
    read.contains(name) ? void(any_is_read = true) : unread.push_back(name);
  }
  if (unread.empty()) return;
  const std::string fault = fmt::format("{}: the model does not read {}{}.{}", job.options.init, quote(unread[0]),
                                        unread.size() > 1 ? fmt::format(" and {} more", unread.size() - 1) : "",
                                        did_you_mean(unread[0], std::vector(read.begin(), read.end())));
  any_is_read ? job.warn(fault) : fail("{}", fault);
}

void load_parameters(detail::Job& job) {
  const std::string& path = job.options.init;
  job.workspace.set(job.net.initializers);
  job.halves = provenance_of(job.net).halves;
  if (data::holds_named_tensors(path)) {
    data::NamedTensors weights = data::load_named(path);
    check_weights_are_read(job, weights.tensors);
    job.workspace.set(weights.tensors);
    for (const auto& [name, tensor] : weights.tensors) job.halves.erase(name);
    job.halves.merge(weights.halves);
    job.framework = weights.framework;
  } else if (!path.empty()) {
    const Net init = load_net(path);
    run(init, job.workspace);
    // An init net has no 16-bit floats.
    for (const std::string& name : written_blobs(init)) job.halves.erase(name);
  }
  job.parameters = tensors_named(job.workspace.names(), job.workspace);
  job.encodings = job.known_encodings = stored_encodings(job.parameters);
  // Backflow's own state, such as that of random operators, is no parameter.
  std::erase_if(job.parameters, [](const auto& named) { return is_reserved(named.first); });
}

// A seed is read after the net has run, so a value of the model's own would silently take its place.
void refuse_overwritten_seed(const Net& net, const std::string& seed) {
  for_each_operator(net, [&](const Operator& op) {
    if (std::ranges::find(op.outputs, seed) == op.outputs.end()) return;
    fail("the seed cannot be called {}: the model writes that blob. Feed it under another name.", quote(seed));
  });
}

// The Constant operators whose values the weights replace, that a word of --wrt names or is the module of, or that it
// matches if nothing else does.
std::vector<std::string> constants_used_as_weights(const Net& net, const TensorMap& given,
                                                   const std::vector<std::string>& wrt) {
  const TensorMap constants = float_constants(net);
  if (constants.empty()) return {};
  std::vector<std::string> names;
  TensorMap with_constants = given;
  for (const auto& [name, value] : constants) {
    const auto names_it = [&name = name, is_array = value.rank() > 0](const std::string& word) {
      return word == name ||
             (is_array && name.starts_with(word.ends_with(".*") ? word.substr(0, word.size() - 1) : word + '.'));
    };
    if (given.contains(name) || std::ranges::any_of(wrt, names_it)) names.push_back(name);
    if (value.rank() > 0) with_constants.emplace(name, value);
  }
  for (const std::string& word : wrt) {
    if (constants.contains(word) || names_parameters(net, given, word)) continue;
    for (const std::string& name : choose_parameters(net, with_constants, {word})) {
      if (constants.contains(name) && std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return names;
}

// Also for each alias that the weights have a value for, which the model would otherwise overwrite.
void untie_aliases(Net& net, std::vector<std::string> words, TensorMap& parameters, Workspace& workspace) {
  const std::map<std::string, std::string> aliases = aliases_of_initializers(net);
  for (const auto& [alias, original] : aliases) {
    if (parameters.contains(alias)) words.push_back(alias);
  }
  if (words.empty()) return;
  untie(net, words);
  for (const auto& [alias, original] : aliases) {
    if (net.initializers.contains(alias))
      workspace.set(alias, parameters.emplace(alias, parameters.at(original)).first->second);
  }
}

Encodings encodings_of_resumed_run(const Checkpoints& checkpoints, const Peers& peers) {
  if (!checkpoints.resume) return {};
  TensorMap stored;
  together(peers, [&] {
    if (peers.rank != 0) return;
    // The trainer will warn of any that is damaged.
    std::optional<Checkpoint> newest = CheckpointFolder(checkpoints.folder).newest([](const std::string&) {});
    if (newest) stored.insert(newest->tensors.extract(std::string(kEncodingsBlob)));
  });
  return stored_encodings(peers.count > 1 ? from_first(peers, stored) : stored);
}

// This comes before anything that may fail, since the other processes wait for it.
std::unique_ptr<detail::Job> new_job(LoadedModel::Options options) {
  auto job = std::make_unique<detail::Job>();
  job->begun_with = encodings_of_resumed_run(options.training.checkpoints, options.training.peers);
  job->options = std::move(options);
  return job;
}

void fill_workspace(detail::Job& job) {
  const LoadedModel::Options& options = job.options;
  const TrainOptions& training = options.training;
  const ThreadLimit limit(training.threads);
  validate(job.net);
  seed_random(job.workspace, training.seed);
  load_parameters(job);
  untie_aliases(job.net, options.untie, job.parameters, job.workspace);

  for (const std::string& archive : options.archives) {
    for (auto& [name, tensor] : load_tensors(archive)) {
      job.fed[name] = job.read({.blob = name, .content = std::move(tensor)});
    }
  }
  for (const Source& source : job.open(options.inputs)) job.fed[source.blob] = job.read(source);
  job.fit_directions();
  std::vector<std::string> varied = training.wrt;
  const TensorMap constants = options.tangents.empty() ? TensorMap() : float_constants(job.net);
  for (const TangentOptions::Direction& direction : options.tangents) {
    if (constants.contains(direction.blob)) varied.push_back(direction.blob);
  }
  TensorMap given = job.fed;
  given.insert(job.parameters.begin(), job.parameters.end());
  if (const auto weights = constants_used_as_weights(job.net, given, varied); !weights.empty()) {
    promote_constants(job.net, weights);
    for (const std::string& name : weights) {
      job.workspace.set(name, job.parameters.emplace(name, job.net.initializers.at(name)).first->second);
    }
  }
  job.workspace.set(job.fed);
  for (const Loss& loss : training.losses) {
    if (job.fed.contains(loss.seed)) refuse_overwritten_seed(job.net, loss.seed);
  }

  if (options.criterion && !training.losses.empty()) {
    job.plain_net = job.net;
    job.net = with_criterion(std::move(job.net), *options.criterion, options.target, options.output);
  }
}

}  // namespace

LoadedModel::LoadedModel(const std::string& path, Options options) : job_(new_job(std::move(options))) {
  const Net& loaded = job_->net = load_net(path);
  if (std::error_code ignored;
      !provenance_of(loaded).given.empty() && std::filesystem::is_regular_file(path, ignored)) {
    job_->onnx_file = {path, std::filesystem::last_write_time(path), provenance_of(loaded).given};
  }
  fill_workspace(*job_);
}

LoadedModel::LoadedModel(Net net, Options options) : job_(new_job(std::move(options))) {
  job_->net = std::move(net);
  fill_workspace(*job_);
}

LoadedModel::LoadedModel(LoadedModel&& other) noexcept = default;
LoadedModel& LoadedModel::operator=(LoadedModel&& other) noexcept = default;
LoadedModel::~LoadedModel() = default;

}  // namespace backflow
