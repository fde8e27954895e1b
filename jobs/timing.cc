// Timing the steps of a loaded model.
#include <backflow/program.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "controlflow/dataflow.h"
#include "jobs/job.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "train/model.h"
#include "train/run_state.h"
#include "train/split_step.h"
#include "train/step.h"

namespace backflow {
namespace {

// The fed blobs that a step would spoil for the next one. Feeding the others again would change nothing.
TensorMap overwritten_inputs(const detail::Job& job, const std::vector<std::string>& trained) {
  TensorMap inputs;
  for (const std::string& name : state_blobs(job.net)) {
    if (const auto fed = job.fed.find(name); fed != job.fed.end()) inputs.insert(*fed);
  }
  for (const std::string& name : trained) inputs.erase(name);
  return inputs;
}

// The first step also plans the program, so it is left out of the mean unless it is the only one.
template <class Step>
double time_steps(int64_t steps, Workspace& workspace, const TensorMap& inputs, const Step& step) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
  step();
  if (steps > 1) start = Clock::now();
  for (int64_t i = 1; i < steps; ++i) {
    workspace.set(inputs);
    step();
  }
  return std::chrono::duration<double>(Clock::now() - start).count() /
         static_cast<double>(std::max<int64_t>(steps - 1, 1));
}

LoadedModel::Timing time_forward(detail::Job& job, int64_t steps, const std::vector<std::string>& fetch) {
  const TensorMap inputs = overwritten_inputs(job, {});
  const std::vector<std::string> outputs = fetch.empty() ? job.default_fetch() : fetch;
  LoadedModel::Transformed model = job.transformed(std::move(job.net), outputs, detail::Job::Use::kRun);
  // If nothing is fed, the data is among the parameters. As weights they would leave no work for the steps.
  const bool is_fed =
      std::ranges::any_of(free_inputs(model.net), [&](const std::string& name) { return job.fed.contains(name); });
  if (!is_fed) model.net.initializers.clear();
  const Program program =
      compile(is_fed ? job.hand_over(std::move(model.net)) : std::move(model.net), {.fetch = model.fetch});
  return {.step_seconds = time_steps(steps, job.workspace, inputs, [&] { program.run(job.workspace); })};
}

// The fed blobs that micro-batches are cut from. One with a single row is shared, as broadcasting would share it.
TensorMap fed_batch(const detail::Job& job, const TrainOptions& options) {
  if (options.micro_batch < 0) fail("a micro-batch cannot have {} rows", options.micro_batch);
  if (options.micro_batch == 0) return {};
  const auto is_trained = [&](const std::string& name) { return std::ranges::count(options.wrt, name) > 0; };
  if (const auto mapped = std::ranges::find_if(job.options.map, is_trained); mapped != job.options.map.end()) {
    fail("{} is mapped and also trained, so it cannot be cut into micro-batches", quote(*mapped));
  }
  if (!job.options.map.empty()) return tensors_named(job.options.map, job.workspace);
  std::vector<std::string> read = free_inputs(job.net);
  for (const Loss& loss : options.losses) read.push_back(loss.seed);
  TensorMap batch = job.fed;
  std::erase_if(batch, [&](const auto& named) {
    const auto& [name, tensor] = named;
    return tensor.rank() == 0 || tensor.shape()[0] == 1 || is_trained(name) || job.parameters.contains(name) ||
           std::ranges::count(read, name) == 0;
  });
  try {
    if (!batch.empty()) count_rows(batch);
  } catch (const Error& error) {
    fail(error, "cannot cut the fed blobs into micro-batches: {}. Give those that are not the batch with --init.",
         error.what());
  }
  return batch;
}

// `step` takes a step's number, and gives its loss.
template <class Step>
LoadedModel::Timing time_with_losses(int64_t steps, Workspace& workspace, const TensorMap& inputs, const Step& step) {
  constexpr size_t kFirstLosses = 3;
  LoadedModel::Timing timing;
  int64_t done = 0;
  timing.step_seconds = time_steps(steps, workspace, inputs, [&] {
    timing.last_loss = step(done++);
    if (timing.first_losses.size() < kFirstLosses) timing.first_losses.push_back(*timing.last_loss);
  });
  return timing;
}

LoadedModel::Timing time_training(detail::Job& job, int64_t steps, const std::vector<std::string>& fetch) {
  TrainOptions options = job.options.training;
  options.wrt = job.trained();
  options.no_decay = weights_without_decay(job.net, job.workspace, options);
  options.recompute |= std::exchange(job.options.recompute, false);  // The step does it, once its net is whole.
  const TensorMap inputs = overwritten_inputs(job, options.wrt);
  const TensorMap batch = fed_batch(job, options);
  LoadedModel::Transformed model =
      job.transformed(in_training_mode(std::move(job.net), options.wrt), fetch, detail::Job::Use::kRun);
  options.metrics = model.fetch;
  options.losses = model.losses;
  Net net = job.hand_over(std::move(model.net), options.wrt);
  if (batch.empty() || options.micro_batch >= count_rows(batch)) {
    TrainingStep step(std::move(net), job.workspace, {}, options, steps, false);
    return time_with_losses(steps, job.workspace, inputs, [&](int64_t number) {
      step.run(number);
      return step.gauges().loss();
    });
  }

  SplitStep::Joining joining{state_blobs(net), LabelWeight(net, options), !job.options.map.empty()};
  std::erase_if(joining.state, [&](const std::string& name) { return batch.contains(name); });
  options = joining.labels.reported(options);
  options.per_example = false;
  SplitStep step(std::move(net), job.workspace, batch, options, steps, joining);
  const std::vector<int64_t> rows = rows_in_order(count_rows(batch));
  std::vector<double> values(reported_values(options).size());
  return time_with_losses(steps, job.workspace, inputs, [&](int64_t number) {
    step.run(number, rows, values);
    return values[0];
  });
}

}  // namespace

LoadedModel::Timing LoadedModel::bench(int64_t steps, const std::vector<std::string>& fetch) && {
  if (steps < 1) fail("cannot time {} steps", steps);
  const std::unique_ptr<detail::Job> job = std::move(job_);
  const ThreadLimit limit(job->options.training.threads);
  return (job->options.training.losses.empty() ? time_forward : time_training)(*job, steps, fetch);
}

}  // namespace backflow
