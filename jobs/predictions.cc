// From files of rows to a file of a loaded model's answers.
#include <backflow/io.h>

#include <algorithm>
#include <utility>

#include "controlflow/dataflow.h"
#include "jobs/job.h"
#include "predict/classifier.h"
#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow {
namespace {

// Labels may be named as for `train`, although the model does not read them and the table may lack them.
std::vector<LoadedModel::Feed> feeds_read(const detail::Job& job, const std::vector<LoadedModel::Feed>& data) {
  const std::vector<std::string> inputs = free_inputs(job.model());
  std::vector<LoadedModel::Feed> read;
  for (const LoadedModel::Feed& feed : data) {
    if (std::ranges::count(inputs, feed.blob) > 0) {
      read.push_back(feed);
    } else if (feed.blob != job.options.target && !job.encodings.contains(feed.blob)) {
      job.warn(fmt::format("the model does not read {}.{}", quote(feed.blob), did_you_mean(feed.blob, inputs)));
    }
  }
  if (read.empty()) fail("the model reads none of the --data. `backflow show` lists its inputs.");
  return read;
}

std::vector<Column> kept_columns(const std::vector<Source>& sources, const std::vector<std::string>& lists) {
  const auto source = std::ranges::find_if(sources, [](const Source& one) { return one.table() != nullptr; });
  std::vector<Column> columns;
  for (const std::string& list : lists) {
    if (source == sources.end()) fail("--keep takes columns of a table, and none of the --data is one");
    for (const std::string& name : source->table()->columns(list))
      columns.push_back({name, source->table()->text(name)});
  }
  return columns;
}

std::optional<Classifier> only_classifier(const detail::Job& job, const TensorMap& results) {
  const LoadedModel::Options& options = job.options;
  const std::vector<Classifier> found =
      find_classifiers(job.model(), results, {options.criterion, options.output, options.target, job.known_encodings});
  if (found.size() > 1) job.warn("several outputs could hold the scores of the classes. Name one with --output.");
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

void write_predictions(detail::Job& job, const std::vector<LoadedModel::Feed>& data, const std::string& path,
                       const std::vector<std::string>& fetch, const std::vector<std::string>& keep, bool is_last) {
  job.refuse_map("predict()");
  const Net& model = job.model();
  const bool writes_arrays = file_ending(path) == ".npz";
  if (writes_arrays && !keep.empty()) fail("{}: columns can be kept only in a .csv or .tsv file", path);
  const std::vector<Source> sources = job.open(feeds_read(job, data));
  std::vector<Column> columns = kept_columns(sources, keep);
  TensorMap rows;
  for (const Source& source : sources) rows[source.blob] = job.read(source);
  job.warn_of_unsaved_classes();

  const TrainOptions& training = job.options.training;
  PredictOptions options{fetch, training.batch, training.per_example, training.threads, training.on_warning};
  const std::string& output = job.options.output;
  if (!output.empty() && std::ranges::count(fetch, output) == 0) options.fetch.push_back(output);
  Net runner = model;
  if (is_last) runner = job.hand_over(std::move(runner));
  TensorMap results = predict(std::move(runner), job.workspace, rows, options);
  const std::optional<Classifier> classifier = only_classifier(job, results);
  const Tensor probabilities =
      classifier ? class_probabilities(model, classifier->output, results.at(classifier->output)) : Tensor();

  if (writes_arrays) {
    if (classifier) results.insert({{"prediction", likeliest(probabilities)}, {"probabilities", probabilities}});
    return job.save_results(results, path);
  }
  if (classifier) {
    add_class_columns(classifier->classes, probabilities, columns);
    results.erase(classifier->output);
  }
  std::vector<std::string> order = fetch.empty() ? final_outputs(model) : fetch;
  for (const auto& [name, tensor] : results) order.push_back(name);
  for (const std::string& name : order) {
    if (auto result = results.extract(name)) columns.push_back({.name = name, .numbers = std::move(result.mapped())});
  }
  save_table(columns, path);
}

}  // namespace

void LoadedModel::predict(const std::vector<Feed>& data, const std::string& path, const std::vector<std::string>& fetch,
                          const std::vector<std::string>& keep) {
  write_predictions(*job_, data, path, fetch, keep, false);
}

void LoadedModel::predict_once(const std::vector<Feed>& data, const std::string& path,
                               const std::vector<std::string>& fetch, const std::vector<std::string>& keep) && {
  write_predictions(*std::exchange(job_, nullptr), data, path, fetch, keep, true);
}

}  // namespace backflow
