#include <backflow/io.h>
#include <backflow/program.h>

#include "cli/commands.h"
#include "cli/job.h"
#include "controlflow/dataflow.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

void warn_of_caffe2_backward_loop(const Net& net) {
  bool found = false;
  for_each_operator(net, [&](const Operator& op) {
    const Net* body = op.type == "While" && op.is_gradient ? op.subnet("loop_net") : nullptr;
    if (body == nullptr) return;
    for (const Operator& inner : body->operators) found |= inner.type == "Do" && inner.is_gradient;
  });
  if (!found) return;
  warn(net.source +
       " holds Caffe2's backward loop, which keeps only one trip's weight gradient. It runs as written; "
       "`backflow grad` on the forward net gives the right gradient.");
}

// A declared output may belong to a branch that does not run, which is no error unless the user asks for it by name.
// Returns a blob to fetch for each output.
std::vector<std::string> make_optional(Net& net, std::vector<std::string> outputs) {
  const std::vector<std::string> conditional = conditional_blobs(net);
  for (std::string& name : outputs) {
    if (std::ranges::count(conditional, name) == 0) continue;
    const std::string optional = "backflow/optional/" + name;
    net.add("AbsentIfUnset", {std::exchange(name, optional)}, {optional}).domain = kPrimitiveDomain;
  }
  return outputs;
}

void execute(Net net, const std::vector<std::string>& fetch, Workspace& workspace, const Flags& flags) {
  if (flags.reference) {
    for (int64_t i = 0; i < flags.repeat; ++i) run(net, workspace);
    return;
  }
  const Program program = compile(std::move(net), {.fetch = fetch, .keep_state = flags.repeat > 1});
  for (int64_t i = 0; i < flags.repeat; ++i) program.run(workspace);
}

void run_command(const Flags& flags) {
  Job job(flags);
  warn_of_caffe2_backward_loop(job.net);
  const std::vector<std::string> fetch = job.fetch();
  std::vector<Gradient> gradients;
  if (!flags.training.losses.empty()) {
    const GradientOptions options{.losses = flags.training.losses, .wrt = job.wrt()};
    // All of them, because a gradient must not take the name of a blob that is only fetched.
    declare_inputs(job.net, job.workspace, job.workspace.names());
    Differentiated training = differentiate(std::move(job.net), options);
    job.net = std::move(training.net);
    gradients = std::move(training.gradients);
  }
  std::vector<std::string> wanted = flags.fetch.empty() ? make_optional(job.net, fetch) : fetch;
  for (const Gradient& gradient : gradients) wanted.push_back(gradient.name);
  execute(std::move(job.net), wanted, job.workspace, flags);

  TensorMap results;
  for (size_t i = 0; i < fetch.size(); ++i) {
    const Blob* blob = job.workspace.find(wanted[i]);
    if (!flags.fetch.empty() || (blob != nullptr && blob->is_tensor()))
      results[fetch[i]] = job.workspace.tensor(wanted[i]);
  }
  for (const Gradient& gradient : gradients) {
    if (!results.emplace("grad/" + gradient.blob, job.workspace.tensor(gradient.name)).second) {
      fail("the fetch {} has the name that the gradient of {} is written under", quote("grad/" + gradient.blob),
           quote(gradient.blob));
    }
  }
  if (!flags.out.empty()) return save_tensors(results, flags.out);
  for (const auto& [name, tensor] : results) fmt::print("{}: {}\n", printable(name), to_string(tensor));
}

void declare_run(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_fetch(syntax, flags);
  syntax.once("--repeat", "N", "Run N times in one workspace", whole_number<int64_t>(flags.repeat, 1));
  syntax.toggle("--reference", "Use the slow reference interpreter", flags.reference);
  syntax.once("--out", "FILE", "Write the results to an .npz or .safetensors file, not a summary",
              file_ending_in(flags.out, {".npz", ".safetensors"}));
}

}  // namespace

constinit const Command kRunCommand{"run", "Compute a model's outputs and, with --loss, its gradients", declare_run,
                                    run_command};

}  // namespace backflow::cli
