#include "predict/inference.h"

#include <backflow/model.h>
#include <backflow/train.h>

#include <algorithm>

#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "train/batches.h"
#include "train/dependence.h"
#include "train/model.h"
#include "train/step.h"

namespace backflow {
namespace {

Tensor slice_rows(const Tensor& tensor, const RowRange& range) {
  Shape shape = tensor.shape();
  const size_t row_bytes = tensor.byte_size() / shape[0];
  shape[0] = range.count;
  Tensor slice = Tensor::uninitialized(tensor.dtype(), shape);
  std::copy_n(static_cast<const char*>(tensor.bytes()) + range.first * row_bytes, slice.byte_size(),
              static_cast<char*>(slice.mutable_bytes()));
  return slice;
}

// A loss for each row would be summed, and would make the result depend on the size of a batch.
void require_mean_losses(const Workspace& workspace, const std::vector<Loss>& losses) {
  for (const Loss& loss : losses) {
    const Tensor& value = workspace.tensor(loss.blob);
    if (loss.seed.empty() && value.size() != 1) {
      fail("the loss {} is {}, but must be one number. AveragedLoss gives the mean of a loss for each row.",
           quote(loss.blob), describe(value));
    }
  }
}

}  // namespace

InferenceRun::InferenceRun(Net net, const Workspace& workspace, const TensorMap& data, std::vector<std::string> fetch,
                           int64_t batch, bool per_example)
    : workspace_(workspace),
      data_(data),
      rows_(count_rows(data)),
      batch_(per_example ? 1 : std::min(batch, rows_)),
      per_example_(per_example),
      fetch_(std::move(fetch)),
      program_(compile(std::move(net), {.fetch = fetch_, .keep_state = false})) {
  if (batch < 1) fail("a batch needs at least one row, not {}", batch);
}

void InferenceRun::run_batch(const RowRange& range, Workspace& workspace) const {
  for (const auto& [name, tensor] : data_) workspace.set(name, slice_rows(tensor, range));
  try {
    program_.run(workspace);
  } catch (const Error& error) {
    if (!per_example_) throw;
    fail(error, "on example {}: {}", range.first + 1, error.what());
  }
}

void InferenceRun::for_each_batch(const std::function<void(const RowRange&, const Workspace&)>& visit) const {
  const int64_t shares = per_example_ ? std::min<int64_t>(thread_count(), batches()) : 1;
  parallel_for(shares, [&](int64_t share) {
    // A row's result must not depend on how many rows or threads there are.
    const ThreadLimit limit(per_example_ ? 1 : 0);
    Workspace child(&workspace_);
    for (int64_t index = batches() * share / shares; index < batches() * (share + 1) / shares; ++index) {
      run_batch(range(index), child);
      visit(range(index), child);
      // A blob that the net reads and also leaves as a fetch must start afresh in every batch.
      for (const std::string& name : fetch_) child.erase(name);
    }
  });
}

Metrics evaluate(Net net, const Workspace& workspace, const TensorMap& data, const TrainOptions& options) {
  const ThreadLimit limit(options.threads);
  std::vector<std::string> names = options.metrics;
  std::erase(names, "loss");
  net = in_evaluation_mode(std::move(net));
  const InferenceRun run(net, workspace, data, reported_blobs(options), options.batch, options.per_example);
  if (options.on_warning) {
    const std::string doubt =
        doubt_about_batches(net, workspace, data, run.range(0).count, reported_blobs(options), "loss");
    if (!doubt.empty()) options.on_warning(doubt);
  }

  // Kept apart and added in order, so that the threads have no say in the rounding.
  const size_t width = names.size() + 1;
  std::vector<double> terms(run.batches() * width);
  run.for_each_batch([&](const RowRange& range, const Workspace& results) {
    require_mean_losses(results, options.losses);
    const auto weight = static_cast<double>(range.count);
    double* term = &terms[range.index * width];
    for (const std::string& name : names) {
      const Tensor& metric = results.tensor(name);
      *term++ = sum_of_elements(metric) / static_cast<double>(metric.size()) * weight;
    }
    *term = total_loss(results, options.losses) * weight;
  });

  names.emplace_back("loss");
  Metrics metrics;
  for (size_t column = 0; column < width; ++column) {
    double sum = 0;
    for (size_t at = column; at < terms.size(); at += width) sum += terms[at];
    metrics[names[column]] = sum / static_cast<double>(run.rows());
  }
  return metrics;
}

}  // namespace backflow
