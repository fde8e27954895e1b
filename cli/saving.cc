#include "cli/saving.h"

#include <backflow/io.h>
#include <backflow/onnx.h>
#include <unistd.h>

#include <filesystem>

#include "controlflow/dataflow.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/provenance.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

// Those of the parameters that the ONNX file has a place for. Throws if the model reads one of the others.
TensorMap onnx_weights(const Job& job, TensorMap parameters) {
  const std::vector<std::string> inputs = free_inputs(job.net);
  std::erase_if(parameters, [&](const auto& named) {
    const auto& [name, tensor] = named;
    const auto old = job.net.initializers.find(name);
    if (old == job.net.initializers.end() && std::ranges::find(inputs, name) == inputs.end()) return true;
    if (old == job.net.initializers.end() || describe(old->second) != describe(tensor)) {
      fail("{} has no initializer {} that is {}, so it cannot hold that parameter. Use --out F.safetensors.",
           job.flags.model, quote(name), describe(tensor));
    }
    return false;
  });
  return parameters;
}

void export_model(const Job& job, const Datasets& datasets, TensorMap parameters, const std::string& path) {
  const Net& model = job.plain_net ? *job.plain_net : job.net;
  ExportOptions options{.examples = job.fed, .parameters = std::move(parameters), .fetch = final_outputs(model)};
  options.examples.insert(datasets.train.begin(), datasets.train.end());
  if (job.plain_net) {
    const bool has_own_loss =
        std::erase_if(options.fetch, [](const std::string& name) { return name == "loss" || name == "accuracy"; }) > 0;
    const std::string& output = job.flags.output;
    if (!output.empty() && (has_own_loss || std::ranges::count(options.fetch, output) == 0)) options.fetch = {output};
  }
  Net exported = in_evaluation_mode(model);
  // The file spells normalisation out, so a reader would take initializers that hold its statistics for weights.
  for (const auto& [name, scopes, is_trained, is_buffer] : describe_parameters(exported, options.parameters)) {
    if (is_trained || !is_float(options.parameters.at(name).dtype())) continue;
    exported.operators.insert(exported.operators.begin(), {.type = "Constant",
                                                           .outputs = {name},
                                                           .arguments = {{"value", options.parameters.at(name)}},
                                                           .domain = "backflow"});
    options.parameters.erase(name);
    exported.initializers.erase(name);
    std::erase(exported.inputs, name);
  }
  export_onnx(std::move(exported), path, options);
}

}  // namespace

Saver::Saver(const Job& job, const Datasets& datasets)
    : job_(job),
      datasets_(datasets),
      trained_(job.wrt()),
      ending_(file_ending(job.flags.out)),
      writes_back_(ending_ == ".onnx" && job.onnx_file.has_value()) {
  if (ending_ != ".onnx") return;
  if (!writes_back_) {
    export_model(job, datasets, parameters(), "/dev/null");
    return;
  }
  onnx_weights(job, parameters());
  if (!job.flags.for_inference && is_in_training_mode(job.net)) {
    warn(fmt::format(
        "{} will be in training mode, as {} is: other runtimes will use dropout or each batch's own statistics, and "
        "disagree with `predict`. To serve it, add --for-inference.",
        job.flags.out, job.flags.model));
  }
}

TensorMap Saver::parameters() const {
  TensorMap tensors;
  for (const auto& [name, initial] : job_.parameters) tensors[name] = job_.workspace.tensor(name);
  for (const std::string& name : trained_) tensors[name] = job_.workspace.tensor(name);
  return tensors;
}

TensorMap Saver::with_encodings(TensorMap parameters) const {
  store_encodings(job_.saved_encodings, parameters);  // So that they are replaced, even by none.
  store_encodings(job_.encodings, parameters);
  return parameters;
}

void Saver::write_back(const TensorMap& weights) const {
  const Flags& flags = job_.flags;
  std::error_code fault;
  const auto changed = std::filesystem::last_write_time(flags.model, fault);
  if (fault || (changed != job_.onnx_file->changed && given_digest(load_net(flags.model)) != job_.onnx_file->digest)) {
    fail("{} has {} since the training began, and {} was to be a copy of it with the new weights", flags.model,
         fault ? "gone" : "become another model", flags.out);
  }
  (flags.for_inference ? save_onnx_for_inference : save_onnx_weights)(flags.model, weights, flags.out);
}

void Saver::write() const {
  if (writes_back_) return write_back(with_encodings(onnx_weights(job_, parameters())));
  TensorMap weights = with_encodings(parameters());
  const std::string& path = job_.flags.out;
  if (ending_ == ".onnx") return export_model(job_, datasets_, std::move(weights), path);
  ending_.starts_with(".pb") ? save_net(init_net(weights), path) : save_tensors(weights, path);
}

// Tries folders that are likely to be on other disks. Returns the end of a message.
std::string Saver::rescue() const {
  namespace fs = std::filesystem;
  const fs::path out = job_.flags.out;
  std::error_code ignored;
  const fs::path folders[] = {out.parent_path(), "", fs::temp_directory_path(ignored), "/var/tmp", "/dev/shm"};
  const TensorMap weights = with_encodings(parameters());
  std::string last_fault;
  for (const fs::path& folder : folders) {
    fs::path path;
    for (int number = ::getpid(); path.empty() || fs::exists(fs::symlink_status(path, ignored)); ++number) {
      path = folder / fmt::format("rescued-weights-{}.safetensors", number);
    }
    try {
      save_tensors(weights, path);
      return fmt::format("The weights are kept in {}, which --init reads.", path.string());
    } catch (const Error& error) {
      last_fault = error.what();
    }
  }
  return fmt::format("Nor could the weights be kept anywhere else: {}", last_fault);
}

void Saver::save() const {
  if (job_.flags.out.empty()) return;
  try {
    write();
  } catch (const std::exception& error) {
    fail("{}. {}", error.what(), rescue());
  }
}

}  // namespace backflow::cli
