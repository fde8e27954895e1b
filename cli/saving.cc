#include "cli/saving.h"

#include <backflow/io.h>
#include <backflow/onnx.h>

#include <filesystem>

#include "controlflow/dataflow.h"
#include "data/stream.h"
#include "onnx/import/import.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

bool is_onnx_file(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && onnx::is_model(data::FileStream(path).peek(3));
}

TensorMap current_parameters(const Job& job, const std::vector<std::string>& trained) {
  TensorMap parameters;
  for (const auto& [name, initial] : job.parameters) parameters[name] = job.workspace.tensor(name);
  for (const std::string& name : trained) parameters[name] = job.workspace.tensor(name);
  return parameters;
}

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
  for (const auto& [name, scopes, is_trained] : describe_parameters(exported, options.parameters)) {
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

void check_savable(const Job& job, const Datasets& datasets) {
  if (file_ending(job.flags.out) != ".onnx") return;
  TensorMap parameters = current_parameters(job, job.wrt());
  if (is_onnx_file(job.flags.model)) {
    onnx_weights(job, std::move(parameters));
  } else {
    export_model(job, datasets, std::move(parameters), "/dev/null");
  }
}

void save_parameters(const Job& job, const Datasets& datasets, const std::vector<std::string>& trained) {
  const std::string& path = job.flags.out;
  const std::string ending = file_ending(path);
  const bool writes_back = ending == ".onnx" && is_onnx_file(job.flags.model);
  TensorMap parameters = current_parameters(job, trained);
  if (writes_back) parameters = onnx_weights(job, std::move(parameters));
  store_encodings(job.saved_encodings, parameters);  // So that they are replaced, even by none.
  store_encodings(job.encodings, parameters);
  if (writes_back) return save_onnx_weights(job.flags.model, parameters, path);
  if (ending == ".onnx") return export_model(job, datasets, std::move(parameters), path);
  ending.starts_with(".pb") ? save_net(init_net(parameters), path) : save_tensors(parameters, path);
}

}  // namespace backflow::cli
