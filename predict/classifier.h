// Telling which of a model's results holds the scores of classes, and naming the likeliest.
#pragma once

#include <backflow/model.h>
#include <backflow/table.h>

#include <optional>
#include <string>
#include <vector>

namespace backflow {

/// What the user has said of the model. Any of it may be missing.
struct ClassifierHints {
  std::optional<Criterion> criterion;
  std::string output;
  std::string target;
  Encodings encodings;  ///< Those that the weights were trained with.
};

struct Classifier {
  std::string output;
  std::vector<std::string> classes;  ///< Empty if they are known only by number.
};

/// Those of predict()'s results that could be meant.
std::vector<Classifier> find_classifiers(const Net& net, const TensorMap& results, const ClassifierHints& hints);

/// int32[rows], from class_probabilities().
Tensor likeliest(const Tensor& probabilities);

/// Appends "prediction", and the probability of each class.
void add_class_columns(std::vector<std::string> classes, const Tensor& probabilities, std::vector<Column>& columns);

}  // namespace backflow
