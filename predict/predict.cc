#include <backflow/model.h>

#include <cmath>
#include <utility>

#include "controlflow/dataflow.h"
#include "ops/registry.h"
#include "predict/inference.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "train/criteria.h"
#include "train/dependence.h"
#include "train/model.h"

namespace backflow {
namespace {

// The outputs that need no labels. If there are none, running them will say which blob is missing.
std::vector<std::string> computable_outputs(const Net& net, const Workspace& workspace, const TensorMap& data) {
  const auto is_there = [&](const std::string& name) {
    return data.contains(name) || workspace.has(name) || net.initializers.contains(name) || name == kRandomState;
  };
  const std::vector<std::string> inputs = free_inputs(net);
  std::vector<std::string> outputs = final_outputs(net);
  // A blob that some path leaves unwritten counts as an input, but nobody would feed it.
  std::vector<std::string> missing;
  const std::vector<std::string> written = state_blobs(net);
  std::ranges::copy_if(inputs, std::back_inserter(missing), [&](const std::string& name) {
    return !is_there(name) && std::ranges::find(written, name) == written.end();
  });
  for (const Operator& op : net.operators) {
    if (op.type == "AbsentIfUnset") std::erase(missing, op.inputs[0]);  // An optional input.
  }
  const std::string scores = scores_of_own_loss(net);
  if (!scores.empty() && std::ranges::find(outputs, scores) == outputs.end()) outputs.push_back(scores);
  if (missing.empty()) return outputs;
  std::vector<std::string> names;
  std::ranges::copy_if(outputs, std::back_inserter(names), [&](const std::string& output) {
    const std::vector<std::string> needed = needed_inputs(net, {output});
    return std::ranges::find_first_of(needed, missing) == needed.end();
  });
  if (names.empty()) {
    fail(
        "every output of the model needs a blob that was not given, such as {}. Give it, or name what to predict with "
        "--fetch.",
        quote(missing.back()));
  }
  return names;
}

// Joins one fetch's values from all batches. Gives nothing, and the reason, if they are not a value for each row.
std::optional<Tensor> joined(std::span<const Tensor> parts, const InferenceRun& run, std::string& reason) {
  std::optional<Shape> whole;
  for (size_t i = 0; i < parts.size(); ++i) {
    Shape shape = parts[i].shape();
    const int64_t rows = run.range(static_cast<int64_t>(i)).count;
    if (shape.rank() == 0 || shape[0] != rows) {
      if (!run.is_per_example()) {
        reason = fmt::format("is {} for a batch of {} rows, and so has no value for each. --per-example gives it one.",
                             describe(parts[i]), rows);
        return std::nullopt;
      }
      shape = {1};
      for (const int64_t dim : parts[i].shape()) shape.push_back(dim);
    }
    shape[0] = run.rows();
    if (i > 0 && (shape != whole || parts[i].dtype() != parts[0].dtype())) {
      reason = fmt::format("is {} at example 1 but {} at example {}, so its rows do not fit in one array.",
                           describe(parts[0]), describe(parts[i]), run.range(static_cast<int64_t>(i)).first + 1);
      return std::nullopt;
    }
    whole = shape;
  }
  Tensor tensor = Tensor::uninitialized(parts[0].dtype(), whole.value_or(Shape()));
  char* to = static_cast<char*>(tensor.mutable_bytes());
  for (const Tensor& part : parts) to = std::copy_n(static_cast<const char*>(part.bytes()), part.byte_size(), to);
  return tensor;
}

}  // namespace

TensorMap predict(Net net, const Workspace& workspace, const TensorMap& data, const PredictOptions& options) {
  const ThreadLimit limit(options.threads);
  net = in_evaluation_mode(std::move(net));
  const std::vector<std::string> fetch =
      options.fetch.empty() ? computable_outputs(net, workspace, data) : options.fetch;
  const int64_t batch = options.per_example ? 1 : options.batch;
  const auto doubt_about = [&](const std::vector<std::string>& blobs) {
    return options.on_warning ? doubt_about_batches(net, workspace, data, batch, blobs, "prediction") : "";
  };
  // Unless the net is asked again below, the program is the only holder of its weights.
  const bool is_in_doubt = !doubt_about(fetch).empty();
  const InferenceRun run(is_in_doubt ? net : std::exchange(net, {}), workspace, data, fetch, options.batch,
                         options.per_example);

  std::vector<std::vector<Tensor>> parts(fetch.size(), std::vector<Tensor>(run.batches()));
  run.for_each_batch([&](const RowRange& range, const Workspace& results) {
    for (size_t i = 0; i < fetch.size(); ++i) parts[i][range.index] = results.tensor(fetch[i]);
  });

  const auto warn = [&](const std::string& message) {
    if (options.on_warning) options.on_warning(message);
  };
  TensorMap results;
  std::vector<std::string> kept;
  std::vector<std::string> faults;
  for (size_t i = 0; i < fetch.size(); ++i) {
    std::string reason;
    if (std::optional<Tensor> tensor = joined(parts[i], run, reason)) {
      results[fetch[i]] = std::move(*tensor);
      kept.push_back(fetch[i]);
    } else {
      faults.push_back(fmt::format("{} {}", quote(fetch[i]), reason));
    }
  }
  if (!faults.empty() && (!options.fetch.empty() || results.empty())) fail("the fetch {}", faults[0]);
  for (const std::string& fault : faults) warn("an output is left out: " + fault);

  if (const std::string doubt = is_in_doubt ? doubt_about(kept) : ""; !doubt.empty()) warn(doubt);
  return results;
}

Tensor class_probabilities(const Net& net, const std::string& output, const Tensor& scores) {
  if (!is_float(scores.dtype()) || scores.rank() == 0 || scores.size() == 0) {
    fail("{} is {}, which is no classifier's scores", quote(output), describe(scores));
  }
  const Squashing squashing = squashing_of(net, output);
  const int64_t rows = scores.shape()[0];
  const int64_t width = scores.size() / rows;
  const Tensor wide = scores.cast(DType::kFloat64);
  std::vector<double> row(std::max<int64_t>(width, 2));
  Tensor probabilities = Tensor::uninitialized(DType::kFloat32, {rows, std::ssize(row)});
  float* to = probabilities.mutable_data<float>();
  for (const double* from = wide.data<double>(); from != wide.data<double>() + wide.size(); from += width) {
    std::copy_n(from, width, row.end() - width);
    if (width == 1) row[0] = squashing == Squashing::kNone ? 0 : 1 - row[1];
    if (squashing == Squashing::kNone) {
      const double top = std::ranges::max(row);
      double total = 0;
      for (double& score : row) total += score = score == top ? 1 : std::exp(score - top);
      for (double& score : row) score /= total;
    }
    for (const double probability : row) *to++ = static_cast<float>(probability);
  }
  return probabilities;
}

}  // namespace backflow
