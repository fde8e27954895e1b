#include <fmt/format.h>

#include <cmath>

#include "cli/commands.h"
#include "cli/job.h"
#include "cli/json.h"
#include "controlflow/dataflow.h"
#include "train/model.h"
#include "train/step.h"

namespace backflow::cli {
namespace {

struct Timing {
  std::vector<double> first_losses;
  double last_loss = NAN;
  double step_seconds = 0;
};

// The fed blobs that a step would spoil for the next one. Feeding the others again would change nothing.
TensorMap overwritten_inputs(const Job& job, const std::vector<std::string>& trained) {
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
  const Stopwatch first;
  step();
  if (steps == 1) return first.seconds();
  const Stopwatch rest;
  for (int64_t i = 1; i < steps; ++i) {
    workspace.set(inputs);
    step();
  }
  return rest.seconds() / static_cast<double>(steps - 1);
}

Timing time_forward(Job& job) {
  const TensorMap inputs = overwritten_inputs(job, {});
  const CompileOptions options{.fetch = job.fetch()};
  const Program program = compile(std::move(job.net), options);
  return {.step_seconds = time_steps(job.flags.steps, job.workspace, inputs, [&] { program.run(job.workspace); })};
}

Timing time_training(Job& job) {
  constexpr size_t kFirstLosses = 3;
  TrainOptions options = job.flags.training;
  options.wrt = job.wrt();
  options.metrics = job.flags.fetch;
  const TensorMap inputs = overwritten_inputs(job, options.wrt);
  TrainingStep step(in_training_mode(std::move(job.net), options.wrt), job.workspace, options, job.flags.steps, false);
  // A weight that something else still holds would be copied before its first update.
  job.fed.clear();
  job.parameters.clear();
  Timing timing;
  int64_t done = 0;
  timing.step_seconds = time_steps(job.flags.steps, job.workspace, inputs, [&] {
    step.run(done++);
    timing.last_loss = step.gauges().loss();
    if (timing.first_losses.size() < kFirstLosses) timing.first_losses.push_back(timing.last_loss);
  });
  return timing;
}

void bench_command(const Flags& flags) {
  Job job(flags);
  const Timing timing = flags.training.losses.empty() ? time_forward(job) : time_training(job);
  if (flags.json) {
    JsonObject report;
    report.add("steps", flags.steps).add("first_losses", timing.first_losses).add("last_loss", timing.last_loss);
    return report.add("step_seconds", timing.step_seconds).print();
  }
  fmt::print("steps: {}\ntime per step: {:.2f} us\n", flags.steps, timing.step_seconds * 1e6);
  if (!timing.first_losses.empty()) {
    fmt::print("first loss: {:.6g}\nlast loss: {:.6g}\n", timing.first_losses[0], timing.last_loss);
  }
}

void declare_bench(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_fetch(syntax, flags);
  declare_optimizer(syntax, flags);
  syntax.once("--steps", "N", "How many to run (default: 100)", whole_number<int64_t>(flags.steps, 1));
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kBenchCommand{"bench", "Time training steps or, without --loss, forward passes", declare_bench,
                                      bench_command};

}  // namespace backflow::cli
