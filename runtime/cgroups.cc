#include "runtime/cgroups.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <vector>

namespace backflow {
namespace {

using Words = std::vector<std::string>;

// None if there is no such file.
Words lines_of(const std::string& path) {
  Words lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

Words split_at(char separator, std::string_view text) {
  Words words(1);
  for (const char c : text) c == separator ? void(words.emplace_back()) : words.back().push_back(c);
  return words;
}

bool is_listed(std::string_view word, std::string_view list) {
  return std::ranges::count(split_at(',', list), word) > 0;
}

// The table of mounts writes a space in a path as \040.
std::string without_octal_escapes(std::string path) {
  for (size_t at = path.find('\\'); at != std::string::npos && at + 4 <= path.size(); at = path.find('\\', at + 1)) {
    int code = 0;
    std::from_chars(path.data() + at + 1, path.data() + at + 4, code, 8);
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

// The process's group in the hierarchy that has this controller, or in that of version 2, which names none.
std::optional<std::string> own_group(const Words& memberships, std::string_view controller) {
  for (const std::string& line : memberships) {
    // ID:CONTROLLERS:PATH
    const Words fields = split_at(':', line);
    if (fields.size() < 3 || !is_listed(controller, fields[1])) continue;
    return line.substr(fields[0].size() + fields[1].size() + 2);
  }
  return std::nullopt;
}

// The folders of the process's groups and of their ancestors, as far up as is mounted.
Words group_folders(const std::string& root, std::string_view controller) {
  const Words memberships = lines_of(root + "/proc/self/cgroup");
  Words folders;
  for (const std::string& line : lines_of(root + "/proc/self/mountinfo")) {
    // ID PARENT DEVICE TOP MOUNT-POINT ... - TYPE SOURCE OPTIONS
    if (line.find(" - cgroup") == std::string::npos) continue;
    const Words fields = split_at(' ', line);
    if (fields.size() < 10) continue;
    const bool is_unified = fields[fields.size() - 3] == "cgroup2";
    if (!is_unified && !is_listed(controller, fields.back())) continue;
    const std::optional<std::string> group = own_group(memberships, is_unified ? "" : controller);
    if (!group) continue;
    folders.push_back(root + without_octal_escapes(fields[4]));
    // A container's mount may start at its own group, while the group's path still starts at the machine's.
    const std::string top = fields[3] == "/" ? "" : without_octal_escapes(fields[3]);
    if (!group->starts_with(top + '/')) continue;
    for (const std::string& name : split_at('/', group->substr(top.size()))) {
      if (name == "..") break;
      if (!name.empty()) folders.push_back(folders.back() + '/' + name);
    }
  }
  return folders;
}

// A word of the file, as a number. Not positive for no limit, which is written "max" or -1.
int64_t setting_in(const std::string& path, size_t word = 0) {
  const Words lines = lines_of(path);
  const Words words = lines.empty() ? Words() : split_at(' ', lines[0]);
  int64_t number = 0;
  if (word < words.size()) std::from_chars(words[word].data(), words[word].data() + words[word].size(), number);
  return number;
}

void lower_to(int64_t allowed, std::optional<int64_t>& least) {
  if (allowed > 0) least = std::min(allowed, least.value_or(allowed));
}

}  // namespace

std::optional<int64_t> cgroup_cores(const std::string& root) {
  const auto cores = [](int64_t quota, int64_t period) {
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : 0;
  };
  std::optional<int64_t> least;
  for (const std::string& folder : group_folders(root, "cpu")) {
    lower_to(cores(setting_in(folder + "/cpu.max"), setting_in(folder + "/cpu.max", 1)), least);
    lower_to(cores(setting_in(folder + "/cpu.cfs_quota_us"), setting_in(folder + "/cpu.cfs_period_us")), least);
  }
  return least;
}

std::optional<int64_t> cgroup_memory_bytes(const std::string& root) {
  std::optional<int64_t> least;
  for (const std::string& folder : group_folders(root, "memory")) {
    lower_to(setting_in(folder + "/memory.max"), least);
    lower_to(setting_in(folder + "/memory.limit_in_bytes"), least);
  }
  return least;
}

}  // namespace backflow
