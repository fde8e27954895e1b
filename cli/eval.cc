#include "cli/commands.h"
#include "cli/datasets.h"
#include "cli/json.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

void eval_command(const Flags& flags) {
  if (flags.training.losses.empty()) throw UsageError("eval needs --loss or --criterion");
  Job job(flags);
  const Encodings saved = job.encodings;
  const TensorMap data = load_datasets(job).train;
  for (const auto& [blob, encoding] : job.encodings) {
    if (!encoding.classes.empty() && !saved.contains(blob)) {
      warn(fmt::format("the weights hold no class names for {}, so this table's {} are numbered in sorted order",
                       quote(blob), encoding.classes.size()));
    }
  }
  const Metrics metrics = evaluate(std::move(job.net), job.workspace, data, flags.training);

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

void declare(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_data(syntax, flags);
  syntax.repeated("--metric", "BLOB", "Report this blob's mean beside the loss", names(flags.training.metrics));
  syntax.once("--batch", "N", "Rows in a run (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kEvalCommand{"eval", "Measure the loss and metrics of saved weights", declare, eval_command};

}  // namespace backflow::cli
