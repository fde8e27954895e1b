#include <backflow/io.h>

#include "cli/commands.h"
#include "cli/datasets.h"
#include "cli/job.h"
#include "cli/json.h"
#include "cli/progress_display.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/batches.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

// A fault in the test data should show now, and not when the training is over.
void try_first_batch(const Job& job, const TensorMap& test, const TrainOptions& options) {
  try {
    const std::vector<int64_t> rows = rows_in_order(std::min(count_rows(test), options.batch));
    TensorMap batch;
    for (const auto& [name, tensor] : test) batch[name] = take_rows(tensor, rows);
    evaluate(job.net, job.workspace, batch, options);
  } catch (const Error& error) {
    fail("on the --test data: {}", error.what());
  }
}

void list_weights(const Workspace& workspace, const std::vector<std::string>& names) {
  int64_t count = 0;
  std::string list;
  for (const std::string& name : names) {
    const Tensor& tensor = workspace.tensor(name);
    count += tensor.size();
    list += fmt::format("  {} {}\n", printable(name), describe(tensor));
  }
  fmt::print(stderr, "training {} weights:\n{}", count, list);
}

JsonObject to_json(const Metrics& metrics) {
  JsonObject object;
  for (const auto& [name, value] : metrics) object.add(name, value);
  return object;
}

// The loss, then the metrics in the user's order.
void print_metrics(std::string_view label, const Metrics& metrics, const std::vector<std::string>& order) {
  fmt::print("{} loss: {:.4f}\n", label, metrics.at("loss"));
  for (const std::string& name : order) {
    if (name != "loss") fmt::print("{} {}: {:.4f}\n", label, printable(name), metrics.at(name));
  }
}

void report(const Flags& flags, const Progress& result, const Metrics& test) {
  if (flags.json) {
    JsonObject object;
    object.add("steps", result.steps).add("seconds", result.seconds).add("train", to_json(result.metrics));
    if (!test.empty()) object.add("test", to_json(test));
    return object.print();
  }
  fmt::print("{} steps in {:.1f} s\n", result.steps, result.seconds);
  print_metrics("train", result.metrics, flags.training.metrics);
  if (!test.empty()) print_metrics("test", test, flags.training.metrics);
}

void train_command(const Flags& flags) {
  if (flags.training.losses.empty()) throw UsageError("train needs --loss or --criterion");
  Job job(flags);
  const Datasets datasets = load_datasets(job);
  const TensorMap& test = datasets.test;
  TrainOptions options = flags.training;
  options.wrt = job.wrt();

  Progress result;
  {
    ProgressDisplay display(options.epochs);
    options.on_step = [&](const Progress& progress) {
      // By now the model and the training data have shown themselves sound, and get no blame for the test data.
      if (progress.step == 1) {
        if (!test.empty()) try_first_batch(job, test, options);
        list_weights(job.workspace, options.wrt);
      }
      display.update(progress);
    };
    result = train(job.net, job.workspace, datasets.train, options);
  }
  const Metrics test_metrics = test.empty() ? Metrics() : evaluate(job.net, job.workspace, test, options);
  if (!flags.out.empty()) save_parameters(job, datasets, options.wrt);
  report(flags, result, test_metrics);
}

void declare(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_datasets(syntax, flags);

  syntax.repeated("--metric", "BLOB", "Report this blob's mean beside the loss", names(flags.training.metrics));
  declare_optimizer(syntax, flags);
  syntax.once("--batch", "N", "Rows in a step (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  syntax.once("--epochs", "N", "Passes over the data (default: 1)", whole_number<int64_t>(flags.training.epochs, 1));
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kTrainCommand{"train", "Train a model on shuffled batches", declare, train_command};

}  // namespace backflow::cli
