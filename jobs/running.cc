// Running a loaded model on its fed blobs, and checking it there.
#include <backflow/program.h>

#include <algorithm>
#include <utility>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/validate.h"
#include "gradient/check.h"
#include "jobs/job.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "runtime/reserved.h"
#include "train/model.h"

namespace backflow {
namespace {

void warn_of_caffe2_backward_loop(const detail::Job& job) {
  const Net& net = job.net;
  bool found = false;
  for_each_operator(net, [&](const Operator& op) {
    const Net* body = op.type == "While" && op.is_gradient ? op.subnet("loop_net") : nullptr;
    if (body == nullptr) return;
    for (const Operator& inner : body->operators) found |= inner.type == "Do" && inner.is_gradient;
  });
  if (!found) return;
  job.warn(net.source +
           " holds Caffe2's backward loop, which keeps only one trip's weight gradient. It runs as written; "
           "`backflow grad` on the forward net gives the right gradient.");
}

// A declared output may belong to a branch that does not run, which is no error unless the user asks for it by name.
// Returns a blob to fetch for each output.
std::vector<std::string> make_optional(Net& net, std::vector<std::string> outputs) {
  const std::vector<std::string> conditional = conditional_blobs(net);
  for (std::string& name : outputs) {
    if (std::ranges::count(conditional, name) == 0) continue;
    const std::string optional = reserved::kOptionalOutput + name;
    net.add("AbsentIfUnset", {std::exchange(name, optional)}, {optional}).domain = kPrimitiveDomain;
  }
  return outputs;
}

void execute(Net net, const std::vector<std::string>& fetch, Workspace& workspace,
             const LoadedModel::RunOptions& options) {
  if (options.reference) {
    for (int64_t i = 0; i < options.repeat; ++i) run(net, workspace);
    return;
  }
  const Program program = compile(std::move(net), {.fetch = fetch, .keep_state = options.repeat > 1});
  for (int64_t i = 0; i < options.repeat; ++i) program.run(workspace);
}

// It declares every blob, because a gradient must not take the name of one that is only fetched.
Net with_all_inputs(const detail::Job& job) {
  Net net = job.net;
  declare_inputs(net, job.workspace, job.workspace.names());
  return net;
}

TensorMap run_job(detail::Job& job, const LoadedModel::RunOptions& options, bool is_last) {
  if (options.repeat < 1) fail("a net cannot be run {} times", options.repeat);
  const ThreadLimit limit(job.options.training.threads);
  warn_of_caffe2_backward_loop(job);
  const std::vector<std::string> fetch = options.fetch.empty() ? job.default_fetch() : options.fetch;
  using Use = detail::Job::Use;
  LoadedModel::Transformed model = job.transformed(options.gradients ? with_all_inputs(job) : job.net, fetch,
                                                   options.repeat > 1 ? Use::kRepeatedRun : Use::kRun);
  auto [net, gradients] = options.gradients
                              ? differentiate(std::move(model.net), {.losses = model.losses, .wrt = job.trained()})
                              : Differentiated{std::move(model.net)};
  std::vector<std::string> wanted = options.fetch.empty() ? make_optional(net, model.fetch) : model.fetch;
  for (const Gradient& gradient : gradients) wanted.push_back(gradient.name);
  if (is_last && !options.reference) net = job.hand_over(std::move(net));
  execute(std::move(net), wanted, job.workspace, options);

  TensorMap results;
  for (size_t i = 0; i < fetch.size(); ++i) {
    const Blob* blob = job.workspace.find(wanted[i]);
    if (!options.fetch.empty() || (blob != nullptr && blob->is_tensor()))
      results[fetch[i]] = job.workspace.tensor(wanted[i]);
  }
  const auto add = [&](const std::string& key, std::string_view what, const std::string& blob,
                       const std::string& name) {
    if (results.emplace(key, job.workspace.tensor(name)).second) return;
    fail("the fetch {} has the name that the {} of {} is written under", quote(key), what, quote(blob));
  };
  for (size_t i = 0; i < model.tangents.size(); ++i) {
    const std::string& blob = model.tangents[i].blob;
    const auto value = results.find(blob);
    if (value != results.end() && is_float(value->second.dtype()))
      add("tangent/" + blob, "tangent", blob, wanted[fetch.size() + i]);
  }
  for (const auto& [blob, name] : gradients) add("grad/" + blob, "gradient", blob, name);
  return results;
}

}  // namespace

TensorMap LoadedModel::run(const RunOptions& options) { return run_job(*job_, options, false); }

TensorMap LoadedModel::run_once(const RunOptions& options) && {
  return run_job(*std::exchange(job_, nullptr), options, true);
}

void LoadedModel::run_once(const RunOptions& options, const std::string& path) && {
  const std::unique_ptr<detail::Job> job = std::move(job_);
  job->save_results(run_job(*job, options, true), path);
}

GradientCheck LoadedModel::check(int order, std::string* forward_refusal) const {
  validate(job_->net);
  check_loops_can_end(job_->net);
  if (job_->options.training.losses.empty()) return {};
  const ThreadLimit limit(job_->options.training.threads);
  const Transformed model = job_->transformed(with_all_inputs(*job_), {}, detail::Job::Use::kRun);
  const CheckFindings check =
      check_both_modes(model.net, job_->workspace, {.losses = model.losses, .wrt = trained()}, order);
  if (forward_refusal != nullptr) *forward_refusal = check.forward_refusal;
  return {check.fault, check.compared, check.skipped};
}

}  // namespace backflow
