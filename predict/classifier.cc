#include "predict/classifier.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "controlflow/dataflow.h"
#include "runtime/fail.h"
#include "train/criteria.h"
#include "train/dependence.h"

namespace backflow {
namespace {

bool lists(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

// The saved classes that `output` predicts: those of the target, or else of the one blob that it does not depend on.
std::vector<std::string> classes_for(const Net& net, const ClassifierHints& hints, const std::string& output) {
  const std::vector<std::string> features = needed_inputs(net, {output});
  std::vector<const Encoding*> targets;
  for (const auto& [blob, encoding] : hints.encodings) {
    const bool is_target = hints.target.empty() ? !lists(features, blob) : blob == hints.target;
    if (is_target && !encoding.classes.empty()) targets.push_back(&encoding);
  }
  return targets.size() == 1 ? targets[0]->classes : std::vector<std::string>();
}

}  // namespace

std::vector<Classifier> find_classifiers(const Net& net, const TensorMap& results, const ClassifierHints& hints) {
  if (hints.criterion == Criterion::kMeanSquaredError || (!hints.criterion && hints.encodings.empty())) return {};
  const std::vector<std::string> outputs = final_outputs(net);
  const std::string own_scores = scores_of_own_loss(net);
  std::vector<Classifier> found;
  for (const auto& [name, scores] : results) {
    if (!is_float(scores.dtype()) || scores.size() == 0) continue;
    const bool may_be_scores = !hints.output.empty() ? name == hints.output
                                                     : name == own_scores || lists(outputs, name) ||
                                                           squashing_of(net, name) != Squashing::kNone;
    if (!may_be_scores) continue;
    Classifier classifier{name, classes_for(net, hints, name)};
    const int64_t width = scores.size() / scores.shape()[0];
    const auto count = std::ssize(classifier.classes);
    const bool is_only = results.size() == 1 || name == hints.output || name == own_scores;
    const bool is_one_choice =
        width == 1 || (scores.shape()[scores.rank() - 1] == width && hints.criterion != Criterion::kBinaryCrossEntropy);
    const bool fits =
        count == 0 ? hints.criterion && is_only : count == std::max<int64_t>(width, 2) || (is_only && count < width);
    if (!is_one_choice || !fits) continue;
    if (is_only) return {classifier};
    found.push_back(std::move(classifier));
  }
  // Beside an output with a score for each class, one with a single number is something else.
  const auto is_single = [&](const Classifier& one) {
    return results.at(one.output).size() == results.at(one.output).shape()[0];
  };
  if (!std::ranges::all_of(found, is_single)) std::erase_if(found, is_single);
  return found;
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

}  // namespace backflow
