#include "predict/inference.h"

#include <backflow/model.h>
#include <backflow/train.h>

#include <algorithm>
#include <cmath>

#include "ops/type_rules.h"
#include "predict/distinct_rows.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "runtime/reserved.h"
#include "train/batches.h"
#include "train/dependence.h"
#include "train/label_weight.h"
#include "train/model.h"
#include "train/rows.h"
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
      program_(compile(net, {.fetch = fetch_, .keep_state = false})) {
  if (batch < 1) fail("a batch needs at least one row, not {}", batch);
  if (per_example) most_mapped_ = std::min({batch, rows_, examples_per_run(net, workspace, data, fetch_)});
  if (most_mapped_ > 1) net_ = std::move(net);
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

// A kernel may round otherwise for more or fewer rows. So the rows that run together are chosen by their contents, and
// neither their order nor the number of threads can change a result.
void InferenceRun::visit_mapped(const Visit& visit) const {
  Net net = net_;
  std::vector<std::string> stacked = fetch_;
  std::vector<Loss> no_losses;
  const bool has_keys = map_examples(net, data_, stacked, no_losses);
  const Program program = compile(std::move(net), {.fetch = stacked, .keep_state = false});
  // Alone, each row would start from the workspace's key.
  const Tensor key = workspace_.has(kRandomState) ? workspace_.tensor(kRandomState) : Tensor::zeros(DType::kInt64, {2});
  const DistinctRows distinct(data_);
  const auto count = std::ssize(distinct.firsts());
  share_out((count + most_mapped_ - 1) / most_mapped_, [&](int64_t group, Workspace& workspace) {
    const int64_t start = group * most_mapped_;
    const std::span rows = distinct.firsts().subspan(start, std::min(most_mapped_, count - start));
    for (const auto& [name, tensor] : data_) {
      const Shape shape = Shape{std::ssize(rows), 1} + sub_shape(tensor.shape(), 1, tensor.rank());
      workspace.set(name, take_rows(tensor, rows).reshaped(shape));
    }
    if (has_keys) workspace.set(reserved::kRowKeys, take_rows(key.reshaped({1, 2}), std::vector<int64_t>(rows.size())));
    program.run(workspace);
    Workspace of_row;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      for (size_t k = 0; k < fetch_.size(); ++k) of_row.set(fetch_[k], take_row(workspace.tensor(stacked[k]), i));
      for (const int64_t row : distinct.equal_to(start + i)) visit(range(row), of_row);
    }
  });
}

void InferenceRun::share_out(int64_t count, const std::function<void(int64_t, Workspace&)>& work) const {
  const int64_t shares = per_example_ ? std::min<int64_t>(thread_count(), count) : 1;
  parallel_for(shares, [&](int64_t share) {
    // A row's result must not depend on how many threads there are.
    const ThreadLimit limit(per_example_ ? 1 : 0);
    Workspace child(&workspace_);
    for (int64_t index = count * share / shares; index < count * (share + 1) / shares; ++index) work(index, child);
  });
}

void InferenceRun::for_each_batch(const Visit& visit) const {
  try {
    if (most_mapped_ > 1) return visit_mapped(visit);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // One by one, the rows show which is at fault. They may also differ in shape, and need less memory.
  }
  share_out(batches(), [&](int64_t index, Workspace& workspace) {
    run_batch(range(index), workspace);
    visit(range(index), workspace);
    // A blob that the net reads and also leaves as a fetch must start afresh in every batch.
    for (const std::string& name : fetch_) workspace.erase(name);
  });
}

Metrics evaluate(Net net, const Workspace& workspace, const TensorMap& data, const TrainOptions& options) {
  const ThreadLimit limit(options.threads);
  net = in_evaluation_mode(std::move(net));
  const int64_t batch = rows_at_once(options);
  if (options.on_warning && !options.per_example) {
    const std::string doubt = doubt_about_batches(net, workspace, data, batch, reported_blobs(options), "loss");
    if (!doubt.empty()) options.on_warning(doubt);
  }
  const LabelWeight labels(net, options);
  const TrainOptions summed = labels.multiplied(labels.reported(options));
  const std::vector<std::string> blobs = reported_values(summed);
  const InferenceRun run(std::move(net), workspace, data, reported_blobs(summed), batch, options.per_example);

  // Kept apart and added in order, so that the threads have no say in the rounding.
  const size_t width = blobs.size();
  std::vector<double> terms(run.batches() * width);
  run.for_each_batch([&](const RowRange& range, const Workspace& results) {
    require_mean_losses(results, summed.losses);
    const auto rows = static_cast<double>(range.count);
    double* term = &terms[range.index * width];
    term[0] = total_loss(results, summed.losses) * rows;
    for (size_t i = 1; i < width; ++i) {
      const Tensor& metric = results.tensor(blobs[i]);
      term[i] = sum_of_elements(metric) / static_cast<double>(metric.size()) * rows;
    }
  });

  std::vector<double> means(width);
  for (size_t at = 0; at < terms.size(); ++at) means[at % width] += terms[at];
  for (double& mean : means) mean /= static_cast<double>(run.rows());
  labels.divide(means);
  const std::vector<std::string> names = reported_values(options);
  Metrics metrics;
  for (size_t i = 0; i < names.size(); ++i)
    metrics[names[i]] = labels.weighs(i) && labels.among(means) == 0 ? NAN : means[i];
  return metrics;
}

}  // namespace backflow
