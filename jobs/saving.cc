// Writing a loaded model, or its weights.
#include <backflow/io.h>

#include <algorithm>
#include <filesystem>

#include "controlflow/dataflow.h"
#include "data/formats.h"
#include "jobs/job.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/provenance.h"
#include "train/model.h"

namespace backflow {
namespace {

enum class SavedAs : uint8_t { kTensors, kInitNet, kExport, kOwnFile };

SavedAs form_of(const detail::Job& job, const std::string& path) {
  const std::string ending = file_ending(path);
  if (ending == ".safetensors" || ending == ".npz") return SavedAs::kTensors;
  if (ending == ".pbtxt" || ending == ".pb") return SavedAs::kInitNet;
  if (ending == ".onnx") return job.onnx_file ? SavedAs::kOwnFile : SavedAs::kExport;
  fail("{}: the name of a trained model's file must end in .safetensors, .npz, .pbtxt, .pb or .onnx", path);
}

// Those of the parameters that the ONNX file has a place for. Throws if the model reads one of the others.
TensorMap onnx_weights(const detail::Job& job, TensorMap parameters) {
  const std::vector<std::string> inputs = free_inputs(job.net);
  std::erase_if(parameters, [&](const auto& named) {
    const auto& [name, tensor] = named;
    const auto old = job.net.initializers.find(name);
    if (old == job.net.initializers.end() && std::ranges::find(inputs, name) == inputs.end()) return true;
    if (old == job.net.initializers.end() || describe(old->second) != describe(tensor)) {
      fail("{} has no initializer {} that is {}, so it cannot hold that parameter. Use --out F.safetensors.",
           job.onnx_file->path, quote(name), describe(tensor));
    }
    return false;
  });
  return parameters;
}

void export_model(const detail::Job& job, TensorMap parameters, const std::string& path) {
  const Net& model = job.model();
  ExportOptions options{.examples = job.fed, .parameters = std::move(parameters), .fetch = final_outputs(model)};
  options.examples.insert(job.rows.begin(), job.rows.end());
  if (job.plain_net) {
    const bool has_own_loss =
        std::erase_if(options.fetch, [](const std::string& name) { return name == "loss" || name == "accuracy"; }) > 0;
    const std::string& output = job.options.output;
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

// Small updates may not survive it, and the figures of the training do not show that.
void tell_of_rounding(const detail::Job& job, const Halves& halves, const std::string& path) {
  const auto rounded = std::ranges::find_if(job.updated, [&](const auto& name) { return halves.contains(name); });
  if (rounded == job.updated.end()) return;
  job.notify(fmt::format("the weights were trained in float32, and are rounded to {} in {}",
                         to_string(halves.at(*rounded)), path));
}

// Each goes back to the type that it came in, unless that would make a part of it infinite.
void save_weights(const detail::Job& job, const TensorMap& weights, const std::string& path) {
  data::NamedTensors named{.tensors = weights, .framework = job.framework};
  for (const auto& [name, tensor] : weights) {
    const std::optional<Half> half = half_of(job.halves, name, tensor.dtype());
    if (!half) continue;
    if (const std::optional<std::string> overflow = overflow_in(tensor, *half)) {
      job.warn(fmt::format("{} is saved as float32, since {}", quote(name), *overflow));
    } else {
      named.halves[name] = *half;
    }
  }
  if (file_ending(path) == ".npz")
    std::erase_if(named.halves, [](const auto& one) { return one.second == Half::kBfloat16; });
  data::save_named(named, path);
  tell_of_rounding(job, named.halves, path);
}

void require_unchanged(const detail::Job::OnnxFile& source, const std::string& copy) {
  std::error_code fault;
  const auto changed = std::filesystem::last_write_time(source.path, fault);
  if (fault || (changed != source.changed && given_digest(load_net(source.path)) != source.digest)) {
    fail("{} has {} since the training began, and {} was to be a copy of it with the new weights", source.path,
         fault ? "gone" : "become another model", copy);
  }
}

}  // namespace

void LoadedModel::save(const std::string& path, bool for_inference) const {
  const detail::Job& job = *job_;
  switch (form_of(job, path)) {
    case SavedAs::kTensors:
      return save_weights(job, job.with_encodings(parameters()), path);
    case SavedAs::kInitNet:
      return save_net(init_net(job.with_encodings(parameters())), path);
    case SavedAs::kExport:
      return export_model(job, job.with_encodings(parameters()), path);
    case SavedAs::kOwnFile:
      const TensorMap weights = job.with_encodings(onnx_weights(job, parameters()));
      require_unchanged(*job.onnx_file, path);
      (for_inference ? save_onnx_for_inference : save_onnx_weights)(job.onnx_file->path, weights, path);
      return tell_of_rounding(job, provenance_of(job.net).halves, path);
  }
}

void detail::Job::save_results(const TensorMap& results, const std::string& path) const {
  const Halves& declared = provenance_of(net).halves;
  for (const auto& [name, tensor] : results) {
    const std::optional<Half> half = half_of(declared, name, tensor.dtype());
    if (const auto overflow = half == Half::kFloat16 ? overflow_in(tensor, Half::kFloat16) : std::nullopt) {
      warn(fmt::format("{} is written with an infinity, since {}", quote(name), *overflow));
    }
  }
  data::save_named({results, declared}, path);
}

void LoadedModel::check_save(const std::string& path, bool for_inference) const {
  const detail::Job& job = *job_;
  const SavedAs form = form_of(job, path);
  check_writable(path);
  if (form == SavedAs::kExport) export_model(job, job.weights_with(job.trained()), "/dev/null");
  if (form != SavedAs::kOwnFile) return;
  onnx_weights(job, job.weights_with(job.trained()));
  if (!for_inference && is_in_training_mode(job.net)) {
    job.warn(fmt::format(
        "{} will be in training mode, as {} is: other runtimes will use dropout or each batch's own statistics, and "
        "disagree with `predict`. To serve it, add --for-inference.",
        path, job.onnx_file->path));
  }
}

ExportOptions LoadedModel::export_options() const {
  ExportOptions options{.examples = job_->fed, .parameters = job_->parameters};
  std::erase_if(options.parameters,
                [&](const auto& named) { return job_->is_mapped(named.first) && job_->fed.contains(named.first); });
  for (auto& [name, value] : options.parameters) {
    // What is fed in a parameter's place is only an example, until it has been trained.
    const Tensor& present = job_->workspace.tensor(name);
    const auto fed = job_->fed.find(name);
    if (fed == job_->fed.end() || fed->second != present) value = present;
  }
  store_encodings(job_->known_encodings, options.parameters);
  return options;
}

}  // namespace backflow
