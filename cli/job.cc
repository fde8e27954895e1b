#include "cli/job.h"

#include <backflow/io.h>
#include <backflow/program.h>

#include "controlflow/dataflow.h"
#include "controlflow/declared_types.h"
#include "data/formats.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

TensorMap initialise(const std::string& path, Workspace& workspace) {
  if (data::holds_named_tensors(path)) {
    workspace.set(load_tensors(path));
  } else {
    run(load_net(path), workspace);
  }
  TensorMap parameters;
  for (const std::string& name : workspace.names()) {
    // Backflow's own state, such as that of random operators, is no parameter.
    if (workspace.find(name)->is_tensor() && !name.starts_with("backflow/")) parameters[name] = workspace.tensor(name);
  }
  return parameters;
}

}  // namespace

Job::Job(const Flags& command_flags) : flags(command_flags) {
  const TrainOptions& training = flags.training;
  if (training.losses.empty() && !training.wrt.empty()) throw UsageError("--wrt needs --loss");

  if (!flags.out.empty()) check_writable(flags.out);

  net = load_net(flags.model);
  validate(net);
  if (!training.losses.empty() && training.wrt.empty() && flags.init.empty() && net.initializers.empty()) {
    throw UsageError("--loss needs --wrt, or an --init that makes the parameters");
  }
  seed_random(workspace, training.seed);
  workspace.set(net.initializers);
  parameters = flags.init.empty() ? net.initializers : initialise(flags.init, workspace);
  for (const std::string& archive : flags.archives) {
    for (auto& [name, tensor] : load_tensors(archive)) fed[name] = std::move(tensor);
  }
  for (auto& [name, tensor] : load_feeds(flags.inputs)) fed[name] = std::move(tensor);
  narrow_to_declared_types(net, fed);
  workspace.set(fed);
}

std::vector<std::string> Job::wrt() const {
  if (!flags.training.wrt.empty()) return flags.training.wrt;
  std::vector<std::string> names = trained_by_default(net, parameters);
  for (const Loss& loss : flags.training.losses) std::erase(names, loss.seed);
  if (names.empty()) fail("{} makes no float parameter; say with --wrt what to differentiate by", flags.init);
  return names;
}

std::vector<std::string> Job::fetch() const { return flags.fetch.empty() ? final_outputs(net) : flags.fetch; }

TensorMap load_feeds(const std::vector<Feed>& feeds) {
  TensorMap tensors;
  for (const Feed& feed : feeds) tensors[feed.blob] = load_tensor(feed.file);
  return tensors;
}

std::string printable(std::string_view name) {
  std::string quoted = quote(name);
  return !name.empty() && quoted.size() == name.size() + 2 ? std::string(name) : quoted;
}

}  // namespace backflow::cli
