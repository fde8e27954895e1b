#include "train/step.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "controlflow/dataflow.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"
#include "train/model.h"
#include "train/optimizers.h"
#include "train/run_state.h"

namespace backflow {
namespace {

std::string checked_loss_blob(size_t index) { return reserved::kCheckedLoss + std::to_string(index); }

bool has_constant_rate(const TrainOptions& options) {
  return options.schedule == Schedule::kConstant && options.warmup == 0 && !options.rate_factor;
}

double scheduled_factor(Schedule schedule, double share_done) {
  switch (schedule) {
    case Schedule::kCosine:
      return (1 + std::cos(std::numbers::pi * share_done)) / 2;
    case Schedule::kLinear:
      return 1 - share_done;
    case Schedule::kStep:
      return share_done < 0.5 ? 1 : share_done < 0.75 ? 0.1 : 0.01;
    default:
      return 1;
  }
}

Executable compile_step(Differentiated& training, const TensorMap& data, const TrainOptions& options,
                        bool single_losses) {
  Net net = training.net;
  training.net.initializers.clear();  // The program may let go of those that it has packed.
  const CompileOptions settings{.fetch = append_checks(net, options, single_losses), .threads = options.threads};
  return {with_updates(std::move(net), training.gradients, options), settings, fed_blobs(data)};
}

}  // namespace

std::function<double(int64_t)> rate_schedule(Schedule schedule, int64_t steps, int64_t warmup) {
  if (steps < 0) fail("a schedule cannot span {} steps", steps);
  if (warmup < 0) fail("the warm-up cannot take {} steps", warmup);
  return [=](int64_t step) {
    const auto share = [](int64_t part, int64_t whole) {
      return part < whole ? static_cast<double>(part) / static_cast<double>(whole) : 1;
    };
    return step < warmup ? share(step + 1, warmup) : scheduled_factor(schedule, share(step - warmup, steps - warmup));
  };
}

std::vector<std::string> reported_blobs(const TrainOptions& options) {
  std::vector<std::string> names = options.metrics;
  for (const Loss& loss : options.losses) {
    names.push_back(loss.blob);
    if (!loss.seed.empty()) names.push_back(loss.seed);
  }
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

double sum_of_elements(const Tensor& tensor) {
  const auto sum = [](auto values) { return std::accumulate(values.begin(), values.end(), 0.0); };
  if (tensor.dtype() == DType::kFloat32) return sum(tensor.values<float>());
  return sum(tensor.cast(DType::kFloat64).values<double>());
}

double total_loss(const Workspace& workspace, const std::vector<Loss>& losses) {
  double total = 0;
  for (const Loss& loss : losses) {
    const Tensor& value = workspace.tensor(loss.blob);
    if (loss.seed.empty()) {
      total += sum_of_elements(value);
      continue;
    }
    const Tensor& seed = workspace.tensor(loss.seed);
    if (seed.shape() != value.shape()) {
      fail("the loss {} is {}, but its seed {} is {}", quote(loss.blob), describe(value), quote(loss.seed),
           describe(seed));
    }
    const std::vector<double> values = value.to_vector<double>();
    total = std::inner_product(values.begin(), values.end(), seed.to_vector<double>().begin(), total);
  }
  return total;
}

std::vector<std::string> reported_values(const TrainOptions& options) {
  std::vector<std::string> names{"loss"};
  for (const std::string& name : options.metrics) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

std::vector<std::string> weights_without_decay(const Net& net, const Workspace& workspace,
                                               const TrainOptions& options) {
  if (options.no_decay.empty()) return {};
  TensorMap parameters = tensors_named(free_inputs(net), workspace);
  parameters.merge(tensors_named(options.wrt, workspace));
  const std::set<std::string> named = parameters_named(net, parameters, options.no_decay);
  std::vector<std::string> weights = options.wrt;
  std::erase_if(weights, [&](const std::string& name) { return !named.contains(name); });
  return weights;
}

Differentiated with_gradients(Net net, const Workspace& workspace, const TrainOptions& options) {
  if (options.wrt.empty()) fail("there is nothing to train: the model has no float parameter");
  declare_inputs(net, workspace, options.wrt);
  for (const std::string& name : options.wrt) {
    if (workspace.has(name)) net.initializers.erase(name);
  }
  if (options.recompute) net = with_recomputation(std::move(net), reported_blobs(options));
  return differentiate(std::move(net), {.losses = options.losses, .wrt = options.wrt});
}

Net with_updates(Net net, const std::vector<Gradient>& gradients, const TrainOptions& options) {
  UpdateOptions update = options.update;
  if (!update.rate_blob.empty()) fail("training sets the rate itself; give it a rate_factor in place of a rate_blob");
  if (!has_constant_rate(options)) update.rate_blob = reserved::kRate;
  return apply_optimizer(options.optimizer, std::move(net), gradients, update, options.no_decay);
}

std::vector<std::string> append_checks(Net& net, const TrainOptions& options, bool single) {
  std::vector<std::string> blobs = reported_values(options);
  blobs.erase(blobs.begin());
  for (size_t i = 0; i < options.losses.size(); ++i) {
    const Loss& loss = options.losses[i];
    Operator& check = net.add("CheckedLoss", {loss.blob}, {blobs.emplace_back(checked_loss_blob(i))},
                              {{"single", single && loss.seed.empty()}});
    check.domain = "backflow";
    check.name = loss.blob;
    if (!loss.seed.empty()) check.inputs.push_back(loss.seed);
  }
  return blobs;
}

std::vector<std::string> fed_blobs(const TensorMap& data) {
  std::vector<std::string> names;
  for (const auto& [name, column] : data) names.push_back(name);
  return names;
}

void run_checked(const Executable& program, Workspace& workspace, int64_t step) {
  try {
    program.run(workspace);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kNotFinite) throw;
    fail(error, "{} at step {}", error.cause(), step + 1);
  }
}

Gauges::Gauges(Workspace& workspace, const TrainOptions& options) {
  for (size_t i = 0; i < options.losses.size(); ++i) {
    losses_.push_back(&WorkspaceBinding::entry(workspace, checked_loss_blob(i)));
  }
  const std::vector<std::string> names = reported_values(options);
  for (size_t i = 1; i < names.size(); ++i) metrics_.push_back(&WorkspaceBinding::entry(workspace, names[i]));
}

double Gauges::loss() const {
  double total = 0;
  for (const Blob* loss : losses_) total += *loss->tensor().data<double>();
  return total;
}

void Gauges::add_to(std::span<double> values, double weight, int64_t runs) const {
  values[0] += weight * loss() / static_cast<double>(runs);
  for (size_t i = 0; i < metrics_.size(); ++i) {
    const Tensor& metric = metrics_[i]->tensor();
    values[i + 1] += weight * (sum_of_elements(metric) / static_cast<double>(metric.size()));
  }
}

StepRate::StepRate(Workspace& workspace, const TrainOptions& options, int64_t steps)
    : options_(options),
      steps_(steps),
      scheduled_(rate_schedule(options.schedule, steps, options.warmup)),
      base_(std::visit([](const auto& optimizer) { return optimizer.rate; }, options.optimizer)),
      value_(base_) {
  if (!has_constant_rate(options)) blob_.emplace(workspace, reserved::kRate);
}

void StepRate::go_to(int64_t step) {
  if (!blob_) return;
  value_ = base_ * scheduled_(step);
  if (options_.rate_factor) value_ *= options_.rate_factor(step, steps_);
  if (!std::isfinite(static_cast<float>(value_)) || value_ < 0) {
    fail("the schedule gives step {} the rate {}, but it must be a finite number, 0 or more", step + 1, value_);
  }
  blob_->set(value_);
}

TrainingStep::TrainingStep(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options,
                           int64_t steps, bool single_losses)
    : workspace_(workspace),
      training_(with_gradients(std::move(net), workspace, options)),
      program_(compile_step(training_, data, options, single_losses)),
      gauges_(workspace, options),
      rate_(workspace, options, steps) {}

}  // namespace backflow
