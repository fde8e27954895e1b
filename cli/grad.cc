#include <backflow/io.h>
#include <backflow/onnx.h>
#include <fmt/format.h>
#include <malloc.h>

#include "cli/commands.h"
#include "cli/job.h"
#include "cli/json.h"
#include "runtime/file.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

// Reading, differentiating and writing a large net each need about as much memory as the step before has freed.
// Fetching it from the system again would take longer than the work.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

void grad_command(const Flags& flags) {
  if (flags.training.losses.empty()) throw UsageError("grad needs --loss or --criterion");
  keep_freed_memory();
  Job job(flags);
  const GradientOptions options{.losses = flags.training.losses, .wrt = job.wrt()};
  const bool is_onnx = file_ending(flags.out) == ".onnx";
  ExportOptions exported{job.fed, job.parameters, is_onnx ? job.fetch() : flags.fetch, flags.frozen, flags.opset};
  declare_inputs(job.net, job.workspace, options.wrt);
  declare_inputs(job.net, job.workspace, exported.fetch);  // A gradient must not take the name of one of these.
  if (!flags.fetch.empty()) job.net.outputs = flags.fetch;

  for (auto& [name, value] : job.net.initializers) {
    if (job.parameters.contains(name)) value = job.parameters.at(name);
  }

  const Stopwatch stopwatch;
  Differentiated training = differentiate(std::move(job.net), options);
  const double seconds = stopwatch.seconds();
  if (is_onnx) {
    for (const Gradient& gradient : training.gradients) exported.fetch.push_back(gradient.name);
    export_onnx(std::move(training.net), flags.out, exported);
  } else {
    save_net(training.net, flags.out);
  }

  if (flags.json) {
    JsonObject names;
    for (const auto& [blob, name] : training.gradients) names.add(blob, name);
    return JsonObject().add("gradients", names).add("seconds", seconds).print();
  }
  for (const auto& [blob, name] : training.gradients) {
    fmt::print("gradient of {}: {}\n", printable(blob), printable(name));
  }
}

void declare_grad(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_fetch(syntax, flags);
  syntax.once("--out", "FILE", "A .pbtxt, .pb or .onnx file", file_ending_in(flags.out, {".pbtxt", ".pb", ".onnx"}))
      .is_required = true;
  declare_export_form(syntax, flags);
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kGradCommand{"grad", "Write a model's forward and backward pass as one net", declare_grad,
                                     grad_command};

}  // namespace backflow::cli
