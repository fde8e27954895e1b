// Trains a classifier on a table, and writes its prediction for each held-out row. docs/tables.md does the same with
// the command line.
#include <backflow/backflow.h>

#include <algorithm>
#include <iostream>

namespace bf = backflow;

int main(int argc, char** argv) try {
  if (argc != 7) {
    std::cerr << "usage: table_to_predictions MODEL INIT TABLE FEATURES CLASS OUT.csv\n";
    return 2;
  }
  const bf::Net model = bf::load_net(argv[1]);
  bf::Workspace workspace;
  bf::run(bf::load_net(argv[2]), workspace);

  const bf::Table table = bf::load_table(argv[3]);
  const bf::RowSplit split = bf::split_rows(table.rows(), 0.2, 0);
  const bf::Table training = table.take(split.train);
  const bf::Table test = table.take(split.test);
  const bf::Encoding features = bf::fit_encoding(training, argv[4], true);
  const bf::Encoding label = bf::fit_encoding(training, argv[5] + std::string("@class"));
  const auto data_of = [&](const bf::Table& rows) {
    return bf::TensorMap{{"x", bf::encode(rows, features)}, {"label", bf::encode(rows, label)}};
  };

  const bf::Net net = bf::with_criterion(model, bf::Criterion::kCrossEntropy, "label");
  const bf::TrainOptions options{
      .metrics = {"accuracy"}, .optimizer = bf::Adam{.rate = 0.01}, .epochs = 30, .per_example = true};
  bf::train(net, workspace, data_of(training), options);
  std::cout << "held-out accuracy: " << bf::evaluate(net, workspace, data_of(test), options).at("accuracy") << '\n';

  const bf::TensorMap results = bf::predict(model, workspace, data_of(test), {.per_example = true});
  const bf::Tensor probabilities = bf::class_probabilities(model, "logits", results.at("logits"));
  bf::Column names{"prediction"};
  for (int64_t row = 0; row < test.rows(); ++row) {
    const float* first = probabilities.data<float>() + row * probabilities.shape()[1];
    names.text.push_back(label.classes[std::max_element(first, first + label.classes.size()) - first]);
  }
  bf::save_table({{argv[5], test.text(argv[5])}, names, {.name = "p", .numbers = probabilities}}, argv[6]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
