// Where the time of compiled programs goes.
#pragma once

#include <backflow/program.h>

#include <chrono>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace backflow {

class Plan;
struct Step;

/// Times each step that this thread runs, for as long as it lives.
class Profile {
 public:
  /// In a kernel's name, before the reason.
  static constexpr std::string_view kRowByRow = ", row by row: ";
  using Clock = std::chrono::steady_clock;

  struct Row : ProgramProfile::Row {
    std::string family;     ///< The kernel, whatever its shapes.
    double operations = 0;  ///< In one call, if its primitive counts them.
  };
  struct Event {
    size_t row;
    double start;
    double seconds;
  };
  /// Later calls count in their rows, but leave no event.
  static constexpr size_t kMostEvents = 200'000;

  Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  /// This thread's, or null.
  static Profile* current();
  /// Counts a call that has just ended.
  void add(const std::shared_ptr<const Plan>& plan, const Step& step, Clock::time_point start);

  const std::vector<Row>& rows() const { return rows_; }
  const std::vector<Event>& events() const { return events_; }

 private:
  Profile* previous_;
  Clock::time_point start_ = Clock::now();
  std::vector<Row> rows_;
  std::vector<Event> events_;
  // The plan is held so that no other step can come to have the address.
  std::unordered_map<const Step*, std::pair<size_t, std::shared_ptr<const Plan>>> row_of_;
};

}  // namespace backflow
