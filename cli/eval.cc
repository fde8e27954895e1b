#include "cli/commands.h"
#include "cli/datasets.h"
#include "cli/json.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

void eval_command(const Flags& flags) {
  if (flags.training.losses.empty()) throw UsageError("eval needs --loss or --criterion");
  Job job(flags);
  const TensorMap data = load_datasets(job).train;
  warn_of_unsaved_classes(job);
  TrainOptions options = flags.training;
  options.on_warning = warn;
  const Metrics metrics = evaluate(std::move(job.net), job.workspace, data, options);

  std::vector<std::string> order = flags.training.metrics;
  std::erase(order, "loss");
  order.emplace(order.begin(), "loss");
  JsonObject report;
  for (const std::string& name : order) {
    report.add(name, metrics.at(name));
    if (!flags.json) fmt::print("{}: {:.4f}\n", printable(name), metrics.at(name));
  }
  if (flags.json) report.print();
}

void declare_eval(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_data(syntax, flags);
  syntax.repeated("--metric", "BLOB", "Report this blob's mean beside the loss", names(flags.training.metrics));
  syntax.once("--batch", "N", "Rows in a run (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kEvalCommand{"eval", "Measure the loss and metrics of saved weights", declare_eval,
                                     eval_command};

}  // namespace backflow::cli
