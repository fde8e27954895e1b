#include "cli/loading.h"

#include <algorithm>

#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow::cli {

void check_before_loading(const Flags& flags) {
  const TrainOptions& training = flags.training;
  if (training.losses.empty() && !(training.wrt.empty() && flags.freeze.empty())) {
    throw UsageError(std::string(training.wrt.empty() ? "--freeze" : "--wrt") + " needs --loss or --criterion");
  }
  if (!flags.out.empty()) check_writable(flags.out);
}

LoadedModel load_model(const Flags& flags) {
  check_before_loading(flags);
  return {flags.model, flags};
}

void require_weights(const Flags& flags, const LoadedModel& model) {
  const TrainOptions& training = flags.training;
  if (!training.losses.empty() && training.wrt.empty() && flags.init.empty() && model.parameters().empty()) {
    throw UsageError("a loss needs --wrt, or an --init that makes the parameters");
  }
}

LoadedModel::Data load_data(const Flags& flags, LoadedModel& model) {
  for (const Feed& feed : flags.data) {
    if (std::ranges::count(flags.data, feed.blob, &Feed::blob) > 1) {
      throw UsageError(quote(feed.blob) + " has --data twice");
    }
    if (!flags.test.empty() && std::ranges::count(flags.test, feed.blob, &Feed::blob) == 0) {
      throw UsageError(quote(feed.blob) + " has --data but no --test");
    }
  }
  return model.read_data(flags);
}

ExportOptions export_options(const Flags& flags, const LoadedModel& model) {
  ExportOptions options = model.export_options();
  options.fetch = flags.fetch.empty() ? model.outline().outputs() : flags.fetch;
  options.frozen = flags.frozen;
  options.opset = flags.opset;
  return options;
}

}  // namespace backflow::cli
