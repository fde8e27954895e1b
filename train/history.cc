#include "train/history.h"

#include <backflow/table.h>

#include <algorithm>
#include <array>
#include <cmath>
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

History::History(const TrainOptions& options, LabelWeight labels, int64_t steps_in_epoch, int64_t steps)
    : names_(reported_values(options)),
      alphabetical_(names_.size()),
      steps_in_epoch_(steps_in_epoch),
      every_(options.log_every > 0 ? options.log_every : (steps - 1) / kStretches + 1),
      follows_epochs_(options.log_every == 0),
      has_test_(!options.test.empty()),
      labels_(std::move(labels)),
      epoch_{std::vector<double>(names_.size() + 1)},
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
  if (!follows_epochs_) return progress.step % every_ == 0 || (has_test_ && progress.ends_epoch);
  if (every_ < steps_in_epoch_) return progress.step % steps_in_epoch_ % every_ == 0;
  return progress.ends_epoch && progress.epoch % ((every_ - 1) / steps_in_epoch_ + 1) == 0;
}

void History::Sums::clear() {
  std::ranges::fill(totals, 0);
  ignored = 0;
}

double History::mean(const Sums& sums, size_t value) const {
  const double rows = sums.totals[0] - (labels_.weighs(value) ? sums.ignored : 0);
  return rows == 0 ? NAN : sums.totals[value + 1] / rows;
}

void History::add(const Progress& progress, std::span<const double> values, int64_t rows, double rate) {
  if ((progress.step - 1) % steps_in_epoch_ == 0) epoch_.clear();
  const auto all = static_cast<double>(rows);
  const double counted = all * labels_.among(values);
  for (Sums* sums : {&epoch_, &stretch_}) {
    sums->totals[0] += all;
    sums->ignored += all - counted;
    for (size_t i = 0; i < names_.size(); ++i) sums->totals[i + 1] += values[i] * (labels_.weighs(i) ? counted : all);
  }
  if (!is_entry_due(progress)) return;
  entries_.insert(entries_.end(),
                  {static_cast<double>(progress.step), static_cast<double>(progress.epoch), progress.seconds, rate});
  for (size_t i = 0; i < names_.size(); ++i) entries_.push_back(mean(stretch_, i));
  stretch_.clear();
}

bool History::awaits_test(const Progress& progress) const {
  const auto ends_here = [&](const std::vector<double>& entries, size_t size) {
    return !entries.empty() && entries[entries.size() - size] == static_cast<double>(progress.step);
  };
  return progress.ends_epoch && ends_here(entries_, entry_size()) && !ends_here(test_entries_, names_.size() + 1);
}

void History::add_test(int64_t step, const Metrics& metrics) {
  test_entries_.push_back(static_cast<double>(step));
  for (const std::string& name : names_) test_entries_.push_back(metrics.at(name));
}

void History::report(Metrics& metrics) const {
  for (size_t i = 0; metrics.size() < names_.size(); ++i) metrics[names_[i]];
  auto metric = metrics.begin();
  for (const size_t i : alphabetical_) (metric++)->second = mean(epoch_, i);
}

void History::save(TensorMap& tensors) const {
  const auto table = [](const std::vector<double>& numbers, size_t width) {
    return Tensor::from({static_cast<int64_t>(numbers.size() / width), static_cast<int64_t>(width)}, numbers);
  };
  tensors[reserved::kEpochSums] = Tensor::from({std::ssize(epoch_.totals)}, epoch_.totals);
  tensors[reserved::kStretchSums] = Tensor::from({std::ssize(stretch_.totals)}, stretch_.totals);
  tensors[reserved::kLogEntries] = table(entries_, entry_size());
  if (epoch_.ignored != 0 || stretch_.ignored != 0) {
    tensors[reserved::kIgnoredRows] = Tensor::from({2}, std::vector{epoch_.ignored, stretch_.ignored});
  }
  if (!test_entries_.empty()) tensors[reserved::kTestEntries] = table(test_entries_, names_.size() + 1);
}

void History::restore(TensorMap& tensors) {
  const size_t size = names_.size() + 1;
  const auto take_if_there = [&](const char* name, size_t multiple_of) {
    return tensors.contains(name) ? take_numbers(tensors, name, multiple_of) : std::vector<double>();
  };
  (epoch_.totals = take_numbers(tensors, reserved::kEpochSums, size)).resize(size);
  (stretch_.totals = take_numbers(tensors, reserved::kStretchSums, size)).resize(size);
  entries_ = take_numbers(tensors, reserved::kLogEntries, entry_size());
  test_entries_ = take_if_there(reserved::kTestEntries, size);
  std::vector<double> ignored = take_if_there(reserved::kIgnoredRows, 2);
  ignored.resize(2);
  epoch_.ignored = ignored[0];
  stretch_.ignored = ignored[1];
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
  for (size_t i = 0; i < names_.size() && !test_entries_.empty(); ++i) columns.push_back(test_column(i));
  save_table(columns, path);
}

// Blank inside an epoch.
Column History::test_column(size_t value) const {
  Column column{.name = "test " + visible(names_[value])};
  size_t next = 0;
  for (size_t at = 0; at < entries_.size(); at += entry_size()) {
    std::string& cell = column.text.emplace_back();
    if (next == test_entries_.size() || test_entries_[next] != entries_[at]) continue;
    cell = fmt::format("{}", static_cast<float>(test_entries_[next + 1 + value]));
    next += names_.size() + 1;
  }
  return column;
}

std::vector<Curve> History::curves() const {
  std::vector<Curve> curves(names_.size());
  for (size_t i = 0; i < curves.size(); ++i) {
    curves[i].name = names_[i];
    for (size_t at = 0; at < entries_.size(); at += entry_size()) {
      curves[i].points.emplace_back(entries_[at], entries_[at + kFirstColumns.size() + i]);
    }
    for (size_t at = 0; at < test_entries_.size(); at += names_.size() + 1) {
      curves[i].held_out.emplace_back(test_entries_[at], test_entries_[at + 1 + i]);
    }
  }
  return curves;
}

}  // namespace backflow
