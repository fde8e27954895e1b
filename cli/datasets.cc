#include "cli/datasets.h"

#include <backflow/io.h>

#include "controlflow/declared_types.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/model.h"

namespace backflow::cli {

void declare_datasets(Syntax& syntax, Flags& flags) {
  syntax.repeated("--data", "BLOB=FILE", "A .npy or IDX array with a row for each example", feeds(flags.data))
      .is_required = true;
  syntax.repeated("--test", "BLOB=FILE", "The same, to evaluate on at the end", feeds(flags.test));
  declare_per_example(syntax, flags);
  syntax.once("--out", "FILE", "Write all parameters: .safetensors, .npz, or an init net as .pbtxt or .pb",
              file_ending_in(flags.out, {".safetensors", ".npz", ".pbtxt", ".pb"}));
}

Datasets load_datasets(Job& job) {
  TensorMap data = load_feeds(job.flags.data);
  TensorMap test = load_feeds(job.flags.test);
  for (TensorMap* arrays : {&data, &test}) narrow_to_declared_types(job.net, *arrays);
  for (const auto& [name, tensor] : data) {
    if (!test.empty() && !test.contains(name)) throw UsageError(quote(name) + " has --data but no --test");
    // Caffe2's init nets often hold a placeholder for the data.
    job.parameters.erase(name);
    job.workspace.erase(name);
  }
  return {data, test};
}

void save_parameters(const Job& job, const Datasets& /*datasets*/, const std::vector<std::string>& trained) {
  TensorMap parameters;
  for (const auto& [name, initial] : job.parameters) parameters[name] = job.workspace.tensor(name);
  for (const std::string& name : trained) parameters[name] = job.workspace.tensor(name);
  const std::string& path = job.flags.out;
  file_ending(path).starts_with(".pb") ? save_net(init_net(parameters), path) : save_tensors(parameters, path);
}

}  // namespace backflow::cli
