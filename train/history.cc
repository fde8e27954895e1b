#include "train/history.h"

#include <backflow/table.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/reserved.h"
#include "runtime/text.h"
#include "train/step.h"

namespace backflow {
namespace {

constexpr int64_t kStretches = 500;  // The ends of epochs may add as many entries again.
constexpr int64_t kEpochsForCurve = 30;
constexpr std::array kFirstColumns{"step", "epoch", "seconds", "rate"};
constexpr size_t kCountColumns = 2;

std::vector<double> take_numbers(TensorMap& tensors, const char* name, size_t multiple_of) {
  const auto found = tensors.extract(name);
  if (!found || found.mapped().size() % multiple_of != 0) fail("its {} is missing or has the wrong size", quote(name));
  return found.mapped().to_vector<double>();
}

}  // namespace

History::History(const TrainOptions& options, int64_t steps_in_epoch, int64_t steps)
    : names_(reported_values(options)),
      alphabetical_(names_.size()),
      steps_in_epoch_(steps_in_epoch),
      every_(options.log_every > 0 ? options.log_every : (steps - 1) / kStretches + 1),
      follows_epochs_(options.log_every == 0),
      epoch_(names_.size() + 1),
      stretch_(epoch_) {
  if (options.log_every < 0) fail("the log cannot have an entry every {} steps", options.log_every);
  // Whole epochs give a smoother curve, where there are enough of them to draw one.
  if (follows_epochs_ && options.epochs >= kEpochsForCurve) every_ = std::max(every_, steps_in_epoch);
  std::iota(alphabetical_.begin(), alphabetical_.end(), 0);
  std::ranges::sort(alphabetical_, {}, [&](size_t i) { return std::string_view(names_[i]); });
  entries_.reserve(2 * kStretches * entry_size());
}

size_t History::entry_size() const { return kFirstColumns.size() + names_.size(); }

bool History::is_entry_due(const Progress& progress) const {
  if (progress.step == progress.steps) return true;
  if (!follows_epochs_) return progress.step % every_ == 0;
  if (every_ < steps_in_epoch_) return progress.step % steps_in_epoch_ % every_ == 0;
  return progress.ends_epoch && progress.epoch % ((every_ - 1) / steps_in_epoch_ + 1) == 0;
}

void History::add(const Progress& progress, std::span<const double> values, int64_t rows, double rate) {
  if ((progress.step - 1) % steps_in_epoch_ == 0) std::ranges::fill(epoch_, 0);
  const auto weight = static_cast<double>(rows);
  for (size_t i = 0; i < epoch_.size(); ++i) {
    const double term = i == 0 ? weight : values[i - 1] * weight;
    epoch_[i] += term;
    stretch_[i] += term;
  }
  if (!is_entry_due(progress)) return;
  entries_.insert(entries_.end(),
                  {static_cast<double>(progress.step), static_cast<double>(progress.epoch), progress.seconds, rate});
  for (size_t i = 1; i < stretch_.size(); ++i) entries_.push_back(stretch_[i] / stretch_[0]);
  std::ranges::fill(stretch_, 0);
}

void History::report(Metrics& metrics) const {
  for (size_t i = 0; metrics.size() < names_.size(); ++i) metrics[names_[i]];
  auto metric = metrics.begin();
  for (const size_t i : alphabetical_) (metric++)->second = epoch_[i + 1] / epoch_[0];
}

void History::save(TensorMap& tensors) const {
  const auto width = static_cast<int64_t>(entry_size());
  tensors[reserved::kEpochSums] = Tensor::from({std::ssize(epoch_)}, epoch_);
  tensors[reserved::kStretchSums] = Tensor::from({std::ssize(stretch_)}, stretch_);
  tensors[reserved::kLogEntries] = Tensor::from({std::ssize(entries_) / width, width}, entries_);
}

void History::restore(TensorMap& tensors) {
  const size_t size = epoch_.size();
  (epoch_ = take_numbers(tensors, reserved::kEpochSums, size)).resize(size);
  (stretch_ = take_numbers(tensors, reserved::kStretchSums, size)).resize(size);
  entries_ = take_numbers(tensors, reserved::kLogEntries, entry_size());
}

void History::check_path(const std::string& path) {
  const std::string ending = file_ending(path);
  if (ending != ".csv" && ending != ".svg") fail("{}: the name of a log must end in .csv or .svg", path);
  check_writable(path);
}

void History::write(const std::string& path) const {
  if (file_ending(path) == ".svg") return write_file(path, curves_to_svg(curves()));
  const auto count = static_cast<int64_t>(entries_.size() / entry_size());
  std::vector<Column> columns(entry_size());
  for (size_t i = 0; i < columns.size(); ++i) {
    columns[i].name = i < kFirstColumns.size() ? kFirstColumns[i] : visible(names_[i - kFirstColumns.size()]);
    std::vector<double> numbers(count);
    for (int64_t row = 0; row < count; ++row) numbers[row] = entries_[row * entry_size() + i];
    columns[i].numbers = Tensor::from({count}, numbers).cast(i < kCountColumns ? DType::kInt64 : DType::kFloat32);
  }
  save_table(columns, path);
}

std::vector<Curve> History::curves() const {
  std::vector<Curve> curves(names_.size());
  for (size_t i = 0; i < curves.size(); ++i) {
    curves[i].name = names_[i];
    for (size_t at = 0; at < entries_.size(); at += entry_size()) {
      curves[i].points.emplace_back(entries_[at], entries_[at + kFirstColumns.size() + i]);
    }
  }
  return curves;
}

}  // namespace backflow
