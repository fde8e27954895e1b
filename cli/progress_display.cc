#include "cli/progress_display.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "cli/messages.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;
constexpr const char* kClearLine = "\r\x1b[K";

bool is_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

int terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

double share_done(const Progress& progress) {
  return static_cast<double>(progress.step) / static_cast<double>(progress.steps);
}

std::string status(const Progress& progress) {
  return fmt::format("{:3}%  loss {:.4f}  {:.0f} rows/s  {} left", static_cast<int>(100 * share_done(progress)),
                     progress.metrics.at("loss"), static_cast<double>(progress.rows) / progress.seconds,
                     clock_time(progress.seconds * (1 / share_done(progress) - 1)));
}

std::string in_one_line(const Metrics& metrics) {
  std::string text = fmt::format("loss {:.4f}", metrics.at("loss"));
  for (const auto& [name, value] : metrics) {
    if (name != "loss") text += fmt::format("  {} {:.4f}", printable(name), value);
  }
  return text;
}

std::string epoch_summary(const Progress& progress) {
  return in_one_line(progress.metrics) + "  " + clock_time(progress.seconds);
}

}  // namespace

ProgressDisplay::ProgressDisplay(int64_t epochs)
    : epochs_(epochs), on_terminal_(is_terminal()), next_update_(on_terminal_ ? 0 : kSecondsBetweenLines) {}

ProgressDisplay::~ProgressDisplay() { wipe_bar(); }

void ProgressDisplay::update(const Progress& progress) {
  if (!progress.ends_epoch && progress.seconds < next_update_) return;
  next_update_ = progress.seconds + (on_terminal_ ? kSecondsBetweenBars : kSecondsBetweenLines);
  if (progress.ends_epoch || !on_terminal_) {
    wipe_bar();
    cli::say("{}  {}\n", epoch_label(progress), progress.ends_epoch ? epoch_summary(progress) : status(progress));
  }
  if (on_terminal_) draw_bar(progress);
}

void ProgressDisplay::show_test(const Progress& progress, const Metrics& metrics) {
  say(fmt::format("{:>{}}  {}", "test", epoch_label(progress).size(), in_one_line(metrics)));
}

void ProgressDisplay::say(std::string_view line) {
  wipe_bar();
  cli::say("{}\n", line);
}

std::string ProgressDisplay::epoch_label(const Progress& progress) const {
  return fmt::format("epoch {:{}}/{}", progress.epoch, std::to_string(epochs_).size(), epochs_);
}

void ProgressDisplay::draw_bar(const Progress& progress) {
  constexpr int kRoomForText = 60;
  constexpr int kWidestBar = 40;
  const int columns = terminal_width() - 1;  // A line that wraps cannot be redrawn.
  const int width = std::clamp(columns - kRoomForText, 0, kWidestBar);
  const std::string done(static_cast<size_t>(width * share_done(progress)), '#');
  const std::string line = fmt::format("{} [{:.<{}}] {}", epoch_label(progress), done, width, status(progress));
  cli::say("{}{}", kClearLine, line.substr(0, columns));
  shows_bar_ = true;
}

void ProgressDisplay::wipe_bar() {
  if (std::exchange(shows_bar_, false)) std::fputs(kClearLine, stderr);
}

}  // namespace backflow::cli
