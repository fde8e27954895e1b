#include <backflow/program.h>

#include "cli/commands.h"
#include "cli/job.h"
#include "controlflow/validate.h"
#include "runtime/fail.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

void check_command(const Flags& flags) {
  Job job(flags);
  validate(job.net);
  check_loops_can_end(job.net);
  if (flags.training.losses.empty()) return fmt::print("{}: valid\n", flags.model);

  const GradientOptions options{.losses = flags.training.losses, .wrt = job.wrt()};
  declare_inputs(job.net, job.workspace, job.workspace.names());
  const GradientCheck check = check_gradients(job.net, job.workspace, options, flags.order);
  if (!check.holds()) fail("{}: {}", flags.model, check.fault);
  fmt::print("{}: valid; {} derivatives up to order {} agree with finite differences\n", flags.model, check.compared,
             flags.order);
  if (check.skipped > 0)
    fmt::print("{} more lie on a kink, on a jump or at a change of path, and were left out\n", check.skipped);
}

void declare_check(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  syntax.once("--order", "N", "Test derivatives up to this order (default: 1)", whole_number(flags.order, 1));
}

}  // namespace

constinit const Command kCheckCommand{"check", "Validate a model and, with --loss, test its gradients", declare_check,
                                      check_command};

}  // namespace backflow::cli
