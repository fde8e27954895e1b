#include "cli/job.h"

#include <backflow/io.h>
#include <backflow/program.h>

#include <set>

#include "controlflow/dataflow.h"
#include "data/formats.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/provenance.h"
#include "train/model.h"
#include "train/ties.h"

namespace backflow::cli {
namespace {

// A model with initializers would run on its old weights, as if nothing were wrong.
void check_weights_are_read(const Net& net, const TensorMap& weights, const std::string& path) {
  std::set<std::string> read;
  for_each_operator(net, [&](const Operator& op) { read.insert(op.inputs.begin(), op.inputs.end()); });
  std::vector<std::string> unread;
  bool any_is_read = false;
  for (const auto& [name, tensor] : weights) {
    if (name.starts_with("backflow/")) continue;
    read.contains(name) ? void(any_is_read = true) : unread.push_back(name);
  }
  if (unread.empty()) return;
  const std::string fault = fmt::format("{}: the model does not read {}{}.{}", path, quote(unread[0]),
                                        unread.size() > 1 ? fmt::format(" and {} more", unread.size() - 1) : "",
                                        did_you_mean(unread[0], std::vector(read.begin(), read.end())));
  any_is_read ? warn(fault) : fail("{}", fault);
}

TensorMap initial_blobs(const Net& net, const std::string& path, Workspace& workspace) {
  if (data::holds_named_tensors(path)) {
    const TensorMap weights = load_tensors(path);
    check_weights_are_read(net, weights, path);
    workspace.set(weights);
  } else if (!path.empty()) {
    run(load_net(path), workspace);
  }
  TensorMap tensors;
  for (const std::string& name : workspace.names()) {
    if (workspace.find(name)->is_tensor()) tensors[name] = workspace.tensor(name);
  }
  return tensors;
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

}  // namespace

Job::Job(const Flags& command_flags, Encodings of_checkpoint)
    : flags(command_flags), begun_with(std::move(of_checkpoint)) {
  const TrainOptions& training = flags.training;
  if (training.losses.empty() && !(training.wrt.empty() && flags.freeze.empty())) {
    throw UsageError(std::string(training.wrt.empty() ? "--freeze" : "--wrt") + " needs --loss or --criterion");
  }
  if (!flags.out.empty()) check_writable(flags.out);

  net = load_net(flags.model);
  if (std::error_code ignored; net.provenance != nullptr && std::filesystem::is_regular_file(flags.model, ignored)) {
    onnx_file = {std::filesystem::last_write_time(flags.model), provenance_of(net).given};
  }
  validate(net);
  seed_random(workspace, training.seed);
  workspace.set(net.initializers);
  parameters = initial_blobs(net, flags.init, workspace);
  encodings = saved_encodings = stored_encodings(parameters);
  // Backflow's own state, such as that of random operators, is no parameter.
  std::erase_if(parameters, [](const auto& named) { return named.first.starts_with("backflow/"); });
  untie_aliases(net, flags.untie, parameters, workspace);

  for (const std::string& archive : flags.archives) {
    for (auto& [name, tensor] : load_tensors(archive)) fed[name] = read({.blob = name, .content = std::move(tensor)});
  }
  for (const Source& source : open_feeds(flags.inputs)) fed[source.blob] = read(source);
  TensorMap given = fed;
  given.insert(parameters.begin(), parameters.end());
  if (const auto weights = constants_used_as_weights(net, given, training.wrt); !weights.empty()) {
    promote_constants(net, weights);
    for (const std::string& name : weights) {
      workspace.set(name, parameters.emplace(name, net.initializers.at(name)).first->second);
    }
  }
  workspace.set(fed);
  for (const Loss& loss : training.losses) {
    if (fed.contains(loss.seed)) refuse_overwritten_seed(net, loss.seed);
  }

  if (flags.criterion && !training.losses.empty()) {
    plain_net = net;
    net = with_criterion(std::move(net), *flags.criterion, flags.target, flags.output);
  }
}

std::vector<std::string> Job::wrt() const {
  const TrainOptions& training = flags.training;
  if (training.wrt.empty() && flags.init.empty() && parameters.empty()) {
    throw UsageError("a loss needs --wrt, or an --init that makes the parameters");
  }
  TensorMap candidates = parameters;
  if (!training.wrt.empty()) candidates.insert(fed.begin(), fed.end());
  std::vector<std::string> frozen = flags.freeze;
  if (!frozen.empty())
    std::erase_if(frozen,
                  [constants = float_constants(net)](const std::string& word) { return constants.contains(word); });
  std::vector<std::string> names = choose_parameters(net, candidates, training.wrt, frozen);
  const auto drop = [&](const std::string& name) {
    if (std::ranges::find(training.wrt, name) == training.wrt.end()) std::erase(names, name);
  };
  for (const Loss& loss : training.losses) drop(loss.seed);
  drop(flags.target);
  if (names.empty()) fail("the model has no float parameter to train; say with --wrt what to differentiate by");
  return names;
}

std::vector<std::string> Job::fetch() const { return flags.fetch.empty() ? final_outputs(net) : flags.fetch; }

std::string printable(std::string_view name) {
  std::string quoted = quote(name);
  return !name.empty() && quoted.size() == name.size() + 2 ? std::string(name) : quoted;
}

}  // namespace backflow::cli
