#include "tests/support/scratch.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "runtime/file.h"

namespace backflow::test {

Scratch::Scratch() : folder_(std::filesystem::temp_directory_path() / "backflow-test-XXXXXX") {
  if (::mkdtemp(folder_.data()) == nullptr) fail_on_file(folder_, "create");
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string Scratch::write(std::string_view name, std::string_view bytes) const {
  write_file(path(name), bytes);
  return path(name);
}

std::vector<std::string> Scratch::files() const {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace backflow::test
