#include <backflow/io.h>

#include <cmath>
#include <numeric>

#include "cli/commands.h"
#include "cli/datasets.h"
#include "controlflow/dataflow.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/criteria.h"
#include "train/dependence.h"

namespace backflow::cli {
namespace {

struct Classifier {
  std::string output;
  std::vector<std::string> classes;  ///< Empty if they are known only by number.
};

bool lists(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

// Labels may be named as for `train`, although the model does not read them and the table may lack them.
std::vector<Feed> feeds_read(const Job& job) {
  const std::vector<std::string> inputs = free_inputs(job.net);
  std::vector<Feed> read;
  for (const Feed& feed : job.flags.data) {
    if (lists(inputs, feed.blob)) {
      read.push_back(feed);
    } else if (feed.blob != job.flags.target && !job.encodings.contains(feed.blob)) {
      warn(fmt::format("the model does not read {}.{}", quote(feed.blob), did_you_mean(feed.blob, inputs)));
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

// The saved classes that `output` predicts: those of the target, or else of the one blob that it does not depend on.
std::vector<std::string> classes_for(const Job& job, const std::string& output) {
  const std::vector<std::string> features = needed_inputs(job.net, {output});
  std::vector<const Encoding*> targets;
  for (const auto& [blob, encoding] : job.saved_encodings) {
    const bool is_target = job.flags.target.empty() ? !lists(features, blob) : blob == job.flags.target;
    if (is_target && !encoding.classes.empty()) targets.push_back(&encoding);
  }
  return targets.size() == 1 ? targets[0]->classes : std::vector<std::string>();
}

std::optional<Classifier> find_classifier(const Job& job, const TensorMap& results) {
  const Flags& flags = job.flags;
  if (flags.criterion == Criterion::kMeanSquaredError || (!flags.criterion && job.saved_encodings.empty())) return {};
  const std::vector<std::string> outputs = final_outputs(job.net);
  const std::string own_scores = scores_of_own_loss(job.net);
  std::vector<Classifier> found;
  for (const auto& [name, scores] : results) {
    if (!is_float(scores.dtype()) || scores.size() == 0) continue;
    const bool may_be_scores = !flags.output.empty() ? name == flags.output
                                                     : name == own_scores || lists(outputs, name) ||
                                                           squashing_of(job.net, name) != Squashing::kNone;
    if (!may_be_scores) continue;
    Classifier classifier{name, classes_for(job, name)};
    const int64_t width = scores.size() / scores.shape()[0];
    const auto count = std::ssize(classifier.classes);
    const bool is_only = results.size() == 1 || name == flags.output || name == own_scores;
    const bool is_one_choice =
        width == 1 || (scores.shape()[scores.rank() - 1] == width && flags.criterion != Criterion::kBinaryCrossEntropy);
    const bool fits =
        count == 0 ? flags.criterion && is_only : count == std::max<int64_t>(width, 2) || (is_only && count < width);
    if (!is_one_choice || !fits) continue;
    if (is_only) return classifier;
    found.push_back(std::move(classifier));
  }
  // Beside an output with a score for each class, one with a single number is something else.
  const auto is_single = [&](const Classifier& one) {
    return results.at(one.output).size() == results.at(one.output).shape()[0];
  };
  if (!std::ranges::all_of(found, is_single)) std::erase_if(found, is_single);
  if (found.size() > 1) warn("several outputs could hold the scores of the classes. Name one with --output.");
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

Tensor likeliest(const Tensor& probabilities) {
  const int64_t width = probabilities.shape()[1];
  std::vector<int32_t> best(probabilities.shape()[0]);
  for (size_t row = 0; row < best.size(); ++row) {
    const auto values = probabilities.values<float>().subspan(row * width, width);
    if (std::isnan(std::accumulate(values.begin(), values.end(), 0.0F))) {
      fail("the model's scores for example {} are not numbers, so it has no class", row + 1);
    }
    best[row] = static_cast<int32_t>(std::ranges::max_element(values) - values.begin());
  }
  return Tensor::from({std::ssize(best)}, best);
}

void add_class_columns(std::vector<std::string> classes, const Tensor& probabilities, std::vector<Column>& columns) {
  const int64_t rows = probabilities.shape()[0];
  const int64_t width = probabilities.shape()[1];
  const char* prefix = classes.empty() ? "" : "unused ";
  while (std::ssize(classes) < width) classes.push_back(prefix + std::to_string(classes.size()));
  Column& names = columns.emplace_back(Column{"prediction"});
  const Tensor best = likeliest(probabilities);
  for (const int32_t index : best.values<int32_t>()) names.text.push_back(classes[index]);
  for (int64_t index = 0; index < width; ++index) {
    std::vector<float> values(rows);
    for (int64_t row = 0; row < rows; ++row) values[row] = probabilities.data<float>()[row * width + index];
    columns.push_back({.name = "p(" + classes[index] + ")", .numbers = Tensor::from({rows}, values)});
  }
}

void predict_command(const Flags& flags) {
  const bool writes_arrays = file_ending(flags.out) == ".npz";
  if (writes_arrays && !flags.keep.empty()) throw UsageError("--keep needs an --out that ends in .csv or .tsv");
  Job job(flags);
  const std::vector<Source> sources = open_feeds(feeds_read(job));
  std::vector<Column> columns = kept_columns(sources, flags.keep);
  TensorMap data;
  for (const Source& source : sources) data[source.blob] = job.read(source);
  warn_of_unsaved_classes(job);

  PredictOptions options{.fetch = flags.fetch,
                         .batch = flags.training.batch,
                         .per_example = flags.training.per_example,
                         .on_warning = warn};
  if (!flags.output.empty() && !lists(options.fetch, flags.output)) options.fetch.push_back(flags.output);
  TensorMap results = predict(job.net, job.workspace, data, options);
  const std::optional<Classifier> classifier = find_classifier(job, results);
  const Tensor probabilities =
      classifier ? class_probabilities(job.net, classifier->output, results.at(classifier->output)) : Tensor();

  if (writes_arrays) {
    if (classifier) results.insert({{"prediction", likeliest(probabilities)}, {"probabilities", probabilities}});
    return save_tensors(results, flags.out);
  }
  if (classifier) {
    add_class_columns(classifier->classes, probabilities, columns);
    results.erase(classifier->output);
  }
  std::vector<std::string> order = job.fetch();
  for (const auto& [name, tensor] : results) order.push_back(name);
  for (const std::string& name : order) {
    if (auto result = results.extract(name)) columns.push_back({.name = name, .numbers = std::move(result.mapped())});
  }
  save_table(columns, flags.out);
}

void declare_predict(Syntax& syntax, Flags& flags) {
  declare_weights(syntax, flags);
  declare_criterion(syntax, flags);
  declare_data(syntax, flags);
  declare_fetch(syntax, flags);
  syntax.repeated("--keep", "COLUMNS", "Copy these columns of the table, ahead of the predictions", names(flags.keep));
  syntax.once("--batch", "N", "Rows in a run (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  syntax.once("--out", "FILE", "A .csv, .tsv or .npz file", file_ending_in(flags.out, {".csv", ".tsv", ".npz"}))
      .is_required = true;
}

}  // namespace

constinit const Command kPredictCommand{"predict", "Write a model's answer for every row", declare_predict,
                                        predict_command};

}  // namespace backflow::cli
