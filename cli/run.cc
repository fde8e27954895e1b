#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/messages.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

void run_command(const Flags& flags) {
  LoadedModel model = load_model(flags);
  require_weights(flags, model);
  const LoadedModel::RunOptions options{.fetch = flags.fetch,
                                        .gradients = !flags.training.losses.empty(),
                                        .repeat = flags.repeat,
                                        .reference = flags.reference};
  if (!flags.out.empty()) return std::move(model).run_once(options, flags.out);
  const TensorMap results = std::move(model).run_once(options);
  for (const auto& [name, tensor] : results) fmt::print("{}: {}\n", printable(name), to_string(tensor));
}

void declare_run(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_tangents(syntax, flags);
  declare_fetch(syntax, flags);
  declare_map(syntax, flags);
  declare_recompute(syntax, flags);
  syntax.once("--repeat", "N", "Run N times in one workspace", whole_number<int64_t>(flags.repeat, 1));
  syntax.toggle("--reference", "Use the slow reference interpreter", flags.reference);
  syntax.once("--out", "FILE", "Write the results to an .npz or .safetensors file, not a summary",
              file_ending_in(flags.out, {".npz", ".safetensors"}));
}

}  // namespace

constinit const Command kRunCommand{"run", "Compute a model's outputs and, with --loss, its gradients", declare_run,
                                    run_command};

}  // namespace backflow::cli
