// A profile as tables, and as a trace.
#include <backflow/program.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "exec/profile.h"
#include "plot/outline.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/text.h"

namespace backflow {
namespace {

using ProfileRow = Profile::Row;

// Each scope's time includes that of the scopes inside it.
std::string table_of_scopes(const std::vector<ProfileRow>& rows, double total) {
  std::map<std::vector<std::string>, std::array<double, 2>> seconds;
  for (const ProfileRow& row : rows) {
    std::vector<std::string> path;
    seconds[path][row.is_backward ? 1 : 0] += row.seconds;
    for (size_t start = 0; start < row.scope.size(); start += path.back().size() + 1) {
      path.push_back(row.scope.substr(start, row.scope.find('/', start) - start));
      seconds[path][row.is_backward ? 1 : 0] += row.seconds;
    }
  }
  // A large model has thousands of scopes, so the least go. None is shorter than one inside it.
  constexpr size_t kMostShown = 60;
  std::vector<double> times;
  times.reserve(seconds.size());
  for (const auto& [path, time] : seconds) times.push_back(time[0] + time[1]);
  std::ranges::sort(times, std::greater());
  std::string text = " share  forward ms  backward ms  scope\n";
  for (const auto& [path, time] : seconds) {
    if (times.size() > kMostShown && time[0] + time[1] < times[kMostShown - 1]) continue;
    text +=
        fmt::format("{:5.1f}% {:11.3f} {:12.3f}  {}{}\n", 100 * (time[0] + time[1]) / total, time[0] * 1e3,
                    time[1] * 1e3, std::string(2 * path.size(), ' '), path.empty() ? "(all)" : printable(path.back()));
  }
  return text;
}

// Steps that share a name.
struct Total {
  std::string name;
  const ProfileRow* first;
  bool is_one_operator = true;
  int64_t calls = 0;
  double seconds = 0;
  double operations = 0;
};

// The longest first.
std::vector<Total> totals_by(std::string (*name_of)(const ProfileRow&), const std::vector<ProfileRow>& rows) {
  std::vector<Total> totals;
  std::map<std::string, size_t> places;
  for (const ProfileRow& row : rows) {
    const auto [place, is_new] = places.try_emplace(name_of(row), totals.size());
    if (is_new) totals.push_back({place->first, &row});
    Total& total = totals[place->second];
    total.is_one_operator &= row.source == total.first->source && row.scope == total.first->scope;
    total.calls += row.calls;
    total.seconds += row.seconds;
    total.operations += row.operations * static_cast<double>(row.calls);
  }
  std::ranges::sort(totals, std::greater(), &Total::seconds);
  return totals;
}

std::string rate_of(const Total& total) {
  return total.operations > 0 && total.seconds > 0 ? fmt::format("{:.1f}", total.operations / total.seconds * 1e-9)
                                                   : "";
}

// A line for each of the longest, and one for the rest.
template <class Line>
std::string table_of(const std::vector<Total>& totals, size_t most, double seconds, const Line& line) {
  std::string text;
  double rest = 0;
  for (size_t i = 0; i < totals.size(); ++i) {
    if (i < most) {
      text += fmt::format("{:5.1f}% {:10} {}\n", 100 * totals[i].seconds / seconds, totals[i].calls, line(totals[i]));
    } else {
      rest += totals[i].seconds;
    }
  }
  if (totals.size() > most) text += fmt::format("{:5.1f}% in {} more\n", 100 * rest / seconds, totals.size() - most);
  return text;
}

std::string table_of_kernels(const std::vector<ProfileRow>& rows, double seconds) {
  constexpr size_t kMostShown = 30;
  const auto family = [](const ProfileRow& row) { return row.family; };
  return "\n share      calls    total ms  GFLOP/s  kernel\n" +
         table_of(totals_by(family, rows), kMostShown, seconds, [](const Total& total) {
           return fmt::format("{:11.3f} {:>8}  {}", total.seconds * 1e3, rate_of(total), total.name);
         });
}

// The layers of a model repeat, so steps of the same kernel, shape and work share a line.
std::string table_of_steps(const std::vector<ProfileRow>& rows, double seconds) {
  constexpr size_t kMostShown = 60;
  const auto likeness = [](const ProfileRow& row) {
    return fmt::format("{} {} {}", row.is_backward, row.operations, row.kernel);
  };
  return "\n share      calls     us each  GFLOP/s  kernel, and the operator that it serves\n" +
         table_of(totals_by(likeness, rows), kMostShown, seconds, [](const Total& total) {
           const ProfileRow& row = *total.first;
           return fmt::format("{:11.2f} {:>8}  {:<44} {}{}{}{}", total.seconds / static_cast<double>(total.calls) * 1e6,
                              rate_of(total), row.kernel, row.is_backward ? "backward " : "", row.source,
                              row.scope.empty() ? "" : " in " + printable(row.scope),
                              total.is_one_operator ? "" : ", and others");
         });
}

// A loop has no line in the tables, and a short step may have none.
std::string list_of_row_loops(const std::vector<ProfileRow>& rows) {
  std::string text;
  for (const ProfileRow& row : rows) {
    const size_t place = row.kernel.find(Profile::kRowByRow);
    if (place == std::string::npos) continue;
    text += fmt::format("  {}{}{}\n", row.is_backward ? "backward " : "", row.source, row.kernel.substr(place));
  }
  return text.empty() ? "" : "\nnot batched:\n" + text;
}

// JSON is UTF-8, and a scope may hold any bytes.
std::string as_json_text(const std::string& name) { return is_utf8(name) ? name : decode_text(name, "ISO-8859-1"); }

}  // namespace

class ProgramProfile::Impl : public Profile {};

ProgramProfile::ProgramProfile() : impl_(std::make_unique<Impl>()) {}
ProgramProfile::~ProgramProfile() = default;

std::vector<ProgramProfile::Row> ProgramProfile::rows() const { return {impl_->rows().begin(), impl_->rows().end()}; }

std::string ProgramProfile::text() const {
  std::vector<ProfileRow> steps = impl_->rows();
  std::erase_if(steps, [](const Row& row) { return row.holds_steps; });
  double total = 0;
  for (const Row& row : steps) total += row.seconds;
  if (total == 0) return "";
  return table_of_scopes(steps, total) + table_of_kernels(steps, total) + table_of_steps(steps, total) +
         list_of_row_loops(impl_->rows());
}

// Chrome's trace event format, in microseconds. There may be 200,000 events, so only one is a JSON value at a time.
void ProgramProfile::save_trace(const std::string& path) const {
  std::string text = R"({"traceEvents": [)";
  for (const Profile::Event& event : impl_->events()) {
    const Row& row = impl_->rows()[event.row];
    const nlohmann::ordered_json object{
        {"name", as_json_text(row.kernel)},
        {"cat", row.is_backward ? "backward" : "forward"},
        {"ph", "X"},
        {"ts", event.start * 1e6},
        {"dur", event.seconds * 1e6},
        {"pid", 1},
        {"tid", 1},
        {"args", {{"operator", as_json_text(row.source)}, {"scope", as_json_text(row.scope)}}}};
    text.append(&event == impl_->events().data() ? "\n" : ",\n").append(object.dump());
  }
  write_file(path, text + "\n]}\n");
}

}  // namespace backflow
