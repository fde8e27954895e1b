#include "cli/commands.h"
#include "cli/loading.h"
#include "runtime/file.h"

namespace backflow::cli {
namespace {

void predict_command(const Flags& flags) {
  if (file_ending(flags.out) == ".npz" && !flags.keep.empty()) {
    throw UsageError("--keep needs an --out that ends in .csv or .tsv");
  }
  load_model(flags).predict_once(flags.data, flags.out, flags.fetch, flags.keep);
}

void declare_predict(Syntax& syntax, Flags& flags) {
  declare_weights(syntax, flags);
  declare_criterion(syntax, flags);
  declare_data(syntax, flags);
  declare_fetch(syntax, flags);
  syntax.repeated("--keep", "COLUMNS", "Copy these columns of the table, ahead of the predictions", names(flags.keep));
  syntax.once("--batch", "N", "Rows in a run (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  syntax.once("--out", "FILE", "A .csv, .tsv or .npz file", file_ending_in(flags.out, {".csv", ".tsv", ".npz"}))
      .is_required = true;
}

}  // namespace

constinit const Command kPredictCommand{"predict", "Write a model's answer for every row", declare_predict,
                                        predict_command};

}  // namespace backflow::cli
