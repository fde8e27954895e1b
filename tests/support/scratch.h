#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace backflow::test {

/// A folder for one test's files, removed with them at the end.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::string path(std::string_view name) const { return folder_ + "/" + std::string(name); }
  /// Returns the file's path.
  std::string write(std::string_view name, std::string_view bytes) const;
  /// The names of the files, in order.
  std::vector<std::string> files() const;

 private:
  std::string folder_;
};

}  // namespace backflow::test
