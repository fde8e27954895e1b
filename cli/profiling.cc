#include "cli/profiling.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "cli/job.h"
#include "cli/json.h"
#include "cli/messages.h"
#include "cli/readers.h"
#include "exec/profile.h"
#include "runtime/file.h"

namespace backflow::cli {
namespace {

using Row = Profile::Row;

// Each scope's time includes that of the scopes inside it.
void print_scopes(const std::vector<Row>& rows, double total) {
  std::map<std::vector<std::string>, std::array<double, 2>> seconds;
  for (const Row& row : rows) {
    std::vector<std::string> path;
    seconds[path][row.is_backward ? 1 : 0] += row.seconds;
    for (size_t start = 0; start < row.scope.size(); start += path.back().size() + 1) {
      path.push_back(row.scope.substr(start, row.scope.find('/', start) - start));
      seconds[path][row.is_backward ? 1 : 0] += row.seconds;
    }
  }
  say(" share  forward ms  backward ms  scope\n");
  for (const auto& [path, time] : seconds) {
    say("{:5.1f}% {:11.3f} {:12.3f}  {}{}\n", 100 * (time[0] + time[1]) / total, time[0] * 1e3, time[1] * 1e3,
        std::string(2 * path.size(), ' '), path.empty() ? "(all)" : printable(path.back()));
  }
}

void print_steps(std::vector<Row> rows, double total) {
  constexpr size_t kMostShown = 60;
  std::sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) { return a.seconds > b.seconds; });
  say("\n share      calls     us each  kernel, and the operator that it serves\n");
  double rest = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    if (i >= kMostShown) {
      rest += row.seconds;
      continue;
    }
    say("{:5.1f}% {:10} {:11.2f}  {:<44} {}{}{}\n", 100 * row.seconds / total, row.calls,
        row.seconds / static_cast<double>(row.calls) * 1e6, row.kernel, row.is_backward ? "backward " : "", row.source,
        row.scope.empty() ? "" : " in " + printable(row.scope));
  }
  if (rows.size() > kMostShown) say("{:5.1f}% in {} more\n", 100 * rest / total, rows.size() - kMostShown);
}

void print_profile(std::vector<Row> rows) {
  std::erase_if(rows, [](const Row& row) { return row.holds_steps; });
  double total = 0;
  for (const Row& row : rows) total += row.seconds;
  if (total == 0) return say("backflow: no compiled program ran, so there is no profile\n");
  print_scopes(rows, total);
  print_steps(std::move(rows), total);
}

// Chrome's trace event format, in microseconds.
void write_trace(const Profile& profile, const std::string& path) {
  std::string text = R"({"traceEvents": [)";
  for (const Profile::Event& event : profile.events()) {
    const Row& row = profile.rows()[event.row];
    JsonObject object;
    object.add("name", row.kernel).add("cat", row.is_backward ? "backward" : "forward").add("ph", "X");
    object.add("ts", event.start * 1e6).add("dur", event.seconds * 1e6).add("pid", int64_t{1}).add("tid", int64_t{1});
    object.add("args", JsonObject().add("operator", row.source).add("scope", row.scope));
    text.append(&event == profile.events().data() ? "\n" : ",\n").append(object.text());
  }
  write_file(path, text + "\n]}\n");
}

}  // namespace

void Profiling::declare(Syntax& syntax) {
  syntax.toggle("--profile", "Print where the time went, by scope and by operator", wants_table);
  syntax.once("--trace", "FILE", "Write the first steps as a .json trace that Perfetto opens",
              file_ending_in(trace_file, {".json"}));
}

void Profiling::around(const std::function<void()>& work) const {
  if (!wants_table && trace_file.empty()) return work();
  if (!trace_file.empty()) check_writable(trace_file);
  Profile profile;
  work();
  if (wants_table) print_profile(profile.rows());
  if (!trace_file.empty()) write_trace(profile, trace_file);
}

}  // namespace backflow::cli
