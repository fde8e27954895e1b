#include "train/run.h"

#include <backflow/program.h>

#include <algorithm>

#include "controlflow/dataflow.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "train/dependence.h"
#include "train/fingerprint.h"
#include "train/model.h"
#include "train/step.h"

namespace backflow {
namespace {

// The inputs that are neither data nor the key of random operators.
std::vector<std::string> stored_inputs(const Net& net, const TensorMap& data, const TrainOptions& options) {
  std::vector<std::string> fed;
  for (const auto& [name, tensor] : data) {
    if (std::ranges::count(options.wrt, name) > 0) fail("{} is data, so it cannot also be trained", quote(name));
    fed.push_back(name);
  }
  require_read(net, fed, options.losses);
  std::vector<std::string> inputs = free_inputs(net);
  std::erase_if(inputs, [&](const std::string& name) { return data.contains(name) || name == kRandomState; });
  return inputs;
}

}  // namespace

TrainingRun TrainingRun::begin(Net net, Workspace& workspace, const TensorMap& data, TrainOptions options) {
  Batches batches(data, options);
  if (options.micro_batch < 0) fail("a micro-batch cannot have {} rows", options.micro_batch);
  const Progress progress{.steps = batches.in_run()};
  const Checkpoints& checkpoints = options.checkpoints;
  if (checkpoints.every < 0) fail("there cannot be a checkpoint every {} steps", checkpoints.every);
  if (checkpoints.folder.empty() && (checkpoints.resume || checkpoints.every > 0)) fail("checkpoints need a folder");
  validate(net);
  for (const auto& [name, tensor] : net.initializers) {
    if (!workspace.has(name) && !data.contains(name)) workspace.set(name, tensor);
  }

  std::vector<std::string> inputs = stored_inputs(net, data, options);
  if (options.wrt.empty()) {
    TensorMap parameters = tensors_named(inputs, workspace);
    for (const Loss& loss : options.losses) parameters.erase(loss.seed);
    options.wrt = trained_by_default(net, parameters);
  }
  std::ranges::sort(options.wrt);  // Stored state may have one count of steps, named after the first.
  options.no_decay = weights_without_decay(net, workspace, options);
  data::Metadata print;
  if (!checkpoints.folder.empty() || options.peers.count > 1) print = backflow::fingerprint(net, data, options);
  net = in_training_mode(std::move(net), options.wrt, options.per_example);
  LabelWeight labels(net, options);
  History history(options, labels, batches.in_epoch(), batches.in_run());
  RunState state(net, workspace, data, std::move(inputs), options.wrt);
  // The weights may have been drawn from the sequence of the seed itself.
  seed_random(workspace, ~options.seed);
  return {std::move(net),   workspace,          std::move(options), std::move(labels), std::move(print),
          std::move(state), std::move(batches), std::move(history), progress};
}

void TrainingRun::notify(const std::string& text) const {
  if (options.on_notice && options.peers.rank == 0) options.on_notice(text);
}

}  // namespace backflow
