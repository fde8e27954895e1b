#include <backflow/io.h>
#include <fmt/core.h>

#include "cli/commands.h"
#include "cli/job.h"
#include "cli/json.h"
#include "train/model.h"

namespace backflow::cli {

void grad_command(const Flags& flags) {
  if (flags.training.losses.empty()) throw UsageError("grad needs --loss");
  Job job(flags);
  const GradientOptions options{.losses = flags.training.losses, .wrt = job.wrt()};
  declare_inputs(job.net, job.workspace, options.wrt);
  if (!flags.fetch.empty()) job.net.outputs = flags.fetch;

  const Stopwatch stopwatch;
  const Differentiated training = differentiate(std::move(job.net), options);
  const double seconds = stopwatch.seconds();
  save_net(training.net, flags.out);

  if (flags.json) {
    JsonObject names;
    for (const auto& [blob, name] : training.gradients) names.add(blob, name);
    return JsonObject().add("gradients", names).add("seconds", seconds).print();
  }
  for (const auto& [blob, name] : training.gradients) {
    fmt::print("gradient of {}: {}\n", printable(blob), printable(name));
  }
}

}  // namespace backflow::cli
