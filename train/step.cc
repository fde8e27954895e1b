#include "train/step.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "runtime/fail.h"
#include "train/model.h"

namespace backflow {
namespace {

constexpr const char* kScheduledRate = "backflow/optimizer/rate";

Program compile_step(Net net, const Workspace& workspace, const TrainOptions& options) {
  if (options.wrt.empty()) fail("there is nothing to train: the model has no float parameter");
  declare_inputs(net, workspace, options.wrt);
  Differentiated training = differentiate(std::move(net), {.losses = options.losses, .wrt = options.wrt});
  const std::string rate_blob = options.schedule == Schedule::kConstant ? "" : kScheduledRate;
  const auto apply = [&](const auto& optimizer) {
    return optimizer.apply(std::move(training.net), training.gradients, rate_blob);
  };
  return compile(std::visit(apply, options.optimizer), {.fetch = reported_blobs(options), .threads = options.threads});
}

}  // namespace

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

TrainingStep::TrainingStep(Net net, Workspace& workspace, const TrainOptions& options, int64_t steps)
    : workspace_(workspace),
      program_(compile_step(std::move(net), workspace, options)),
      losses_(options.losses),
      schedule_(options.schedule),
      rate_(std::visit([](const auto& optimizer) { return optimizer.rate; }, options.optimizer)),
      steps_(steps) {}

double TrainingStep::run() {
  if (schedule_ == Schedule::kCosine) {
    const double angle = std::numbers::pi * static_cast<double>(done_) / static_cast<double>(steps_);
    workspace_.set(kScheduledRate, Tensor::scalar(static_cast<float>(rate_ * (1 + std::cos(angle)) / 2)));
  }
  program_.run(workspace_);
  ++done_;
  const double loss = only_loss_ != nullptr ? sum_of_elements(only_loss_->tensor()) : total_loss(workspace_, losses_);
  if (done_ == 1 && losses_.size() == 1 && losses_[0].seed.empty()) only_loss_ = workspace_.find(losses_[0].blob);
  if (!std::isfinite(loss)) {
    fail("the loss is {} at step {}. Try a lower rate, and look for NaN or very large values in the data.",
         std::isnan(loss) ? "NaN" : "infinite", done_);
  }
  return loss;
}

}  // namespace backflow
