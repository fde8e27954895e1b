#include <fmt/format.h>

#include "cli/commands.h"
#include "cli/loading.h"

namespace backflow::cli {
namespace {

void show_command(const Flags& flags) {
  const LoadedModel model = load_model(flags);
  require_weights(flags, model);
  NetOutline::View view{.fetch = flags.fetch};
  if (!flags.training.losses.empty()) view.backward = {.losses = flags.training.losses, .wrt = model.trained()};
  if (flags.out.empty()) return fmt::print("{}", model.outline().text(view));
  model.outline().draw(flags.out, view);
}

void declare_show(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_fetch(syntax, flags);
  syntax.once("--out", "FILE", "Draw it in a .dot or .svg file", file_ending_in(flags.out, {".dot", ".svg"}));
}

}  // namespace

constinit const Command kShowCommand{"show", "Print or draw a model and, with --loss, its backward pass", declare_show,
                                     show_command};

}  // namespace backflow::cli
