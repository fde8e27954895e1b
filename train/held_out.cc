#include "train/held_out.h"

#include <algorithm>
#include <utility>

#include "runtime/fail.h"
#include "train/batches.h"

namespace backflow {

HeldOut::HeldOut(const Net& net, const Workspace& workspace, const TensorMap& data, const TrainOptions& options)
    : workspace_(workspace) {
  if (options.test.empty() || options.peers.rank != 0) return;
  for (const auto& [name, rows] : data) {
    if (!options.test.contains(name)) fail("the test data has no {}, which the training data has", quote(name));
  }
  net_ = net;
  options_ = options;
  warn_ = std::exchange(options_.on_warning, nullptr);  // Training gives the same warnings.
}

void HeldOut::forget(const std::vector<std::string>& trained) {
  for (const std::string& name : trained) net_.initializers.erase(name);
}

void HeldOut::try_first_batch() const try {
  const std::vector<int64_t> rows = rows_in_order(std::min(count_rows(options_.test), options_.batch));
  TensorMap batch;
  for (const auto& [name, tensor] : options_.test) batch[name] = take_rows(tensor, rows);
  evaluate(net_, workspace_, batch, options_);
} catch (const Error& error) {
  fail(error, "on the --test data: {}", error.what());
}

std::optional<Metrics> HeldOut::measure() try {
  return evaluate(net_, workspace_, options_.test, options_);
} catch (const Error& error) {
  if (warn_) warn_(fmt::format("the test data is left out from here on: {}", error.what()));
  options_.test.clear();
  return std::nullopt;
}

}  // namespace backflow
