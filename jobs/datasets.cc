// The rows that a model is trained on or measured by.
#include <fmt/ranges.h>

#include <algorithm>

#include "controlflow/dataflow.h"
#include "jobs/job.h"
#include "plot/outline.h"
#include "runtime/fail.h"
#include "train/dependence.h"

namespace backflow {
namespace {

using DataOptions = LoadedModel::DataOptions;

void check_blobs(const detail::Job& job, const DataOptions& asked) {
  if (asked.data.empty()) fail("there is no data");
  if (asked.holdout != 0 && !asked.test.empty()) fail("give a holdout or test data, not both");
  std::vector<std::string> blobs;
  for (const LoadedModel::Feed& feed : asked.data) {
    if (std::ranges::count(blobs, feed.blob) > 0) fail("the data {} is given twice", quote(feed.blob));
    blobs.push_back(feed.blob);
  }
  require_read(job.net, blobs, job.options.training.losses);
  const std::string& target = job.options.target;
  if (job.options.criterion && std::ranges::count(blobs, target) == 0 && !job.workspace.has(target)) {
    fail("nothing feeds the target {}. Add --data {}=FILE.", quote(target), printable(target));
  }
}

// Leaves the training rows in `sources`, and returns the others.
std::vector<Source> hold_out(std::vector<Source>& sources, double share, uint64_t seed) {
  const Source& first = sources[0];
  for (const Source& source : sources) {
    if (source.rows() != first.rows()) {
      fail("the data {} has {} rows, but {} has {}", quote(source.blob), source.rows(), quote(first.blob),
           first.rows());
    }
  }
  const RowSplit split = split_rows(first.rows(), share, seed);
  std::vector<Source> held;
  held.reserve(sources.size());
  for (Source& source : sources) {
    held.push_back(source.take(split.test));
    source = source.take(split.train);
  }
  return held;
}

// A target stays as it is, so that losses and predictions keep its units, and no answer is made up.
EncodingOptions preparation_of(const detail::Job& job, const DataOptions& asked, const Source& source) {
  const LoadedModel::Options& options = job.options;
  const bool is_asked = asked.standardize || asked.missing != Missing::kRefuse;
  if (!is_asked || source.table() == nullptr || source.blob == options.target) return {};
  std::vector<std::string> losses;
  losses.reserve(options.training.losses.size());
  for (const Loss& loss : options.training.losses) losses.push_back(loss.blob);
  if (!options.criterion && !is_feature(source.blob, job.net, job.trained(), losses)) return {};
  return {.standardize = asked.standardize, .missing = asked.missing};
}

// The blobs whose encodings have these statistics.
std::vector<std::string> blobs_with(const detail::Job& job, const std::vector<Source>& sources,
                                    std::vector<double> Encoding::* statistics) {
  std::vector<std::string> blobs;
  for (const Source& source : sources) {
    const auto found = job.encodings.find(source.blob);
    if (found != job.encodings.end() && !(found->second.*statistics).empty()) blobs.push_back(printable(source.blob));
  }
  return blobs;
}

void report_filling(const detail::Job& job, const std::vector<Source>& sources) {
  const std::vector<std::string> blobs = blobs_with(job, sources, &Encoding::fill);
  if (blobs.empty()) fail("--missing has nothing to work on. It takes a table's features, other than integers.");
  job.notify(fmt::format("filling gaps in {} with means", fmt::join(blobs, ", ")));
}

void report_standardizing(const detail::Job& job, const std::vector<Source>& sources) {
  const std::vector<std::string> blobs = blobs_with(job, sources, &Encoding::mean);
  if (blobs.empty()) {
    fail(
        "--standardize has nothing to work on. It takes a table's columns of numbers, other than targets, integers and "
        "those that the weights were already trained on unscaled.");
  }
  job.notify(fmt::format("standardising {}", fmt::join(blobs, ", ")));
}

void warn_of_target_among_features(const detail::Job& job, const std::vector<Source>& sources) {
  const auto target = std::ranges::find(sources, job.options.target, &Source::blob);
  if (target == sources.end() || target->table() == nullptr) return;
  for (const Source& source : sources) {
    if (source.blob == target->blob || source.path != target->path) continue;
    const std::vector<std::string>& features = job.encodings.at(source.blob).columns;
    const auto shared = std::ranges::find_first_of(features, job.encodings.at(target->blob).columns);
    if (shared != features.end()) {
      job.warn(fmt::format("the column {} is in the target and also in {}, so the model can simply copy it",
                           quote(*shared), quote(source.blob)));
    }
  }
}

}  // namespace

LoadedModel::Data LoadedModel::read_data(const DataOptions& options) {
  detail::Job& job = *job_;
  check_blobs(job, options);
  for (const Feed& feed : options.data) {
    // Caffe2's init nets often hold a placeholder for the data.
    job.parameters.erase(feed.blob);
    job.workspace.erase(feed.blob);
  }
  std::vector<Source> sources = job.open(options.data);
  const bool holds_out = options.holdout != 0;
  const std::vector<Source> test =
      holds_out ? hold_out(sources, options.holdout, job.options.training.seed) : job.open(options.test);
  Data data;
  for (const Source& source : sources) data.rows[source.blob] = job.read(source, preparation_of(job, options, source));
  // What is saved describes the training rows, and no blob of an earlier task.
  const std::vector<std::string> inputs = free_inputs(job.net);
  std::erase_if(job.encodings, [&](const auto& named) { return std::ranges::count(inputs, named.first) == 0; });
  const Encodings of_training = job.encodings;
  for (const Source& source : test) {
    try {
      data.test[source.blob] = job.read(source);
    } catch (const Error& error) {
      fail(error, "in the {} rows: {}", holds_out ? "held-out" : "--test", error.what());
    }
  }
  job.encodings = of_training;
  if (options.missing != Missing::kRefuse) report_filling(job, sources);
  if (options.standardize) report_standardizing(job, sources);
  warn_of_target_among_features(job, sources);
  job.rows = data.rows;
  return data;
}

}  // namespace backflow
