#pragma once

#include <backflow/train.h>

namespace backflow::cli {

/// Shows training on standard error: a line for each epoch, and between them a bar on a terminal, or else a line
/// now and then.
class ProgressDisplay {
 public:
  explicit ProgressDisplay(int64_t epochs);
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  /// Wipes the bar, so that an error starts on a clean line.
  ~ProgressDisplay();

  void update(const Progress& progress);
  void show_test(const Progress& progress, const Metrics& metrics);
  void say(std::string_view line);
  void wipe_bar();

 private:
  std::string epoch_label(const Progress& progress) const;
  void draw_bar(const Progress& progress);

  int64_t epochs_;
  bool on_terminal_;
  double next_update_;
  bool shows_bar_ = false;
};

}  // namespace backflow::cli
