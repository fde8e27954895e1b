#include <fmt/format.h>

#include <cmath>

#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/report.h"

namespace backflow::cli {
namespace {

void bench_command(const Flags& flags) {
  if (flags.training.micro_batch > 0 && flags.training.losses.empty())
    throw UsageError("--micro-batch needs --loss or --criterion");
  LoadedModel model = load_model(flags);
  require_weights(flags, model);
  const auto [step_seconds, first_losses, last_loss] = std::move(model).bench(flags.steps, flags.fetch);
  if (flags.json) {
    return print_report({{"steps", flags.steps},
                         {"first_losses", first_losses},
                         {"last_loss", last_loss.value_or(NAN)},
                         {"step_seconds", step_seconds}});
  }
  fmt::print("steps: {}\ntime per step: {:.2f} us\n", flags.steps, step_seconds * 1e6);
  if (last_loss) fmt::print("first loss: {:.6g}\nlast loss: {:.6g}\n", first_losses[0], *last_loss);
}

void declare_bench(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_fetch(syntax, flags);
  declare_map(syntax, flags);
  declare_recompute(syntax, flags);
  declare_optimizer(syntax, flags);
  syntax.once("--steps", "N", "How many to run (default: 100)", whole_number<int64_t>(flags.steps, 1));
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kBenchCommand{"bench", "Time training steps or, without --loss, forward passes", declare_bench,
                                      bench_command};

}  // namespace backflow::cli
