#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/messages.h"
#include "cli/report.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

void eval_command(const Flags& flags) {
  if (flags.training.losses.empty()) throw UsageError("eval needs --loss or --criterion");
  LoadedModel model = load_model(flags);
  const TensorMap rows = load_data(flags, model).rows;
  const Metrics metrics = std::move(model).evaluate_once(rows);

  std::vector<std::string> order = flags.training.metrics;
  std::erase(order, "loss");
  order.emplace(order.begin(), "loss");
  Json report;
  for (const std::string& name : order) {
    report[json_name(name)] = metrics.at(name);
    if (!flags.json) fmt::print("{}: {:.4f}\n", printable(name), metrics.at(name));
  }
  if (flags.json) print_report(report);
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
