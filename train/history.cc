#include "train/history.h"

#include <backflow/table.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/text.h"
#include "train/step.h"

namespace backflow {
namespace {

constexpr int64_t kStretches = 500;  // The ends of epochs may add as many entries again.
constexpr int64_t kEpochsForCurve = 30;
constexpr std::array kFirstColumns{"step", "epoch", "seconds", "rate"};
constexpr size_t kCountColumns = 2;
constexpr const char* kEpochSums = "backflow/progress/epoch_sums";
constexpr const char* kStretchSums = "backflow/progress/stretch_sums";
constexpr const char* kEntries = "backflow/progress/log";

std::string xml_text(const std::string& name) {
  std::string text;
  for (const char c : visible(name))
    text += c == '<' || c == '>' || c == '&' ? fmt::format("&#{};", int{c}) : std::string(1, c);
  return text;
}

// A range that ends at round numbers, and its place on the page.
struct Axis {
  Axis(double least, double most, double smallest_tick, double from, double to) : start(from), end(to) {
    if (!(most - least > 1e-4 * std::abs(most))) {
      const double margin = most == 0 ? 1 : 1e-3 * std::abs(most);
      least -= margin;
      most += margin;
    }
    const double rough = (most - least) / 6;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick = std::max(smallest_tick, power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1));
    first = std::floor(least / tick);
    count = static_cast<int>(std::clamp(std::ceil(most / tick) - first, 1.0, 20.0));
  }

  double tick_value(int index) const { return (first + index) * tick + 0.0; }
  double place(double value) const { return start + (end - start) * (value / tick - first) / count; }

  double start, end, tick, first;
  int count;
};

constexpr int kWidth = 720, kPanelHeight = 280;

// One value against the steps.
std::string panel(const std::string& name, std::vector<std::pair<double, double>> points, double last_step, int top) {
  constexpr int kLeft = 72, kRight = kWidth - 32;
  const int upper = top + 40, lower = top + kPanelHeight - 48;
  std::string svg = fmt::format(R"(<text x="{}" y="{}" font-size="15" font-weight="bold">{}</text>)"
                                "\n",
                                kLeft, upper - 14, xml_text(name));
  std::erase_if(points, [](const auto& point) { return !(std::abs(point.second) < 1e300); });
  if (points.empty()) return svg;
  svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="end">last: {:.4g}</text>)"
                     "\n",
                     kRight, upper - 14, points.back().second);

  const auto extremes = [&] { return std::ranges::minmax(points, {}, &std::pair<double, double>::second); };
  const bool is_logarithmic = extremes().min.second > 0 && extremes().max.second > 100 * extremes().min.second;
  for (auto& [step, value] : points) value = is_logarithmic ? std::log10(value) : value;
  const Axis x(0, last_step, 1, kLeft, kRight);
  const Axis y(extremes().min.second, extremes().max.second, is_logarithmic ? 1 : 0, lower, upper);
  for (int i = 0; i <= y.count; ++i) {
    const double value = y.tick_value(i);
    svg += fmt::format(
        R"(<path d="M{} {:.1f}H{}" stroke="#ddd"/><text x="{}" y="{:.1f}" text-anchor="end">{:.6g}</text>)"
        "\n",
        kLeft, y.place(value), kRight, kLeft - 8, y.place(value) + 4, is_logarithmic ? std::pow(10, value) : value);
  }
  for (int i = 0; i <= x.count; ++i) {
    svg += fmt::format(
        R"(<path d="M{0:.1f} {1}v5" stroke="#888"/><text x="{0:.1f}" y="{2}" text-anchor="middle">{3:.0f}</text>)"
        "\n",
        x.place(x.tick_value(i)), lower, lower + 19, x.tick_value(i));
  }
  svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">step</text>)"
                     "\n",
                     (kLeft + kRight) / 2, lower + 37);
  svg += R"(<polyline fill="none" stroke="#2e75b6" stroke-width="1.5" stroke-linejoin="round" points=")";
  for (const auto& [step, value] : points) svg += fmt::format("{:.1f},{:.1f} ", x.place(step), y.place(value));
  return svg + fmt::format(R"("/><circle cx="{:.1f}" cy="{:.1f}" r="3" fill="#2e75b6"/>)"
                           "\n",
                           x.place(points.back().first), y.place(points.back().second));
}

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
  tensors[kEpochSums] = Tensor::from({std::ssize(epoch_)}, epoch_);
  tensors[kStretchSums] = Tensor::from({std::ssize(stretch_)}, stretch_);
  tensors[kEntries] = Tensor::from({std::ssize(entries_) / width, width}, entries_);
}

void History::restore(TensorMap& tensors) {
  const size_t size = epoch_.size();
  (epoch_ = take_numbers(tensors, kEpochSums, size)).resize(size);
  (stretch_ = take_numbers(tensors, kStretchSums, size)).resize(size);
  entries_ = take_numbers(tensors, kEntries, entry_size());
}

void History::check_path(const std::string& path) {
  const std::string ending = file_ending(path);
  if (ending != ".csv" && ending != ".svg") fail("{}: the name of a log must end in .csv or .svg", path);
  check_writable(path);
}

void History::write(const std::string& path) const {
  if (file_ending(path) == ".svg") return write_file(path, curves());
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

std::string History::curves() const {
  std::string svg =
      fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
                  R"(font-family="sans-serif" font-size="12" fill="#333">)"
                  "\n"
                  R"(<rect width="100%" height="100%" fill="#fff"/>)"
                  "\n",
                  kWidth, kPanelHeight * names_.size());
  for (size_t i = 0; i < names_.size(); ++i) {
    std::vector<std::pair<double, double>> points;
    for (size_t at = 0; at < entries_.size(); at += entry_size()) {
      points.emplace_back(entries_[at], entries_[at + kFirstColumns.size() + i]);
    }
    const double last_step = points.back().first;
    svg += panel(names_[i], std::move(points), last_step, kPanelHeight * static_cast<int>(i));
  }
  return svg + "</svg>\n";
}

}  // namespace backflow
