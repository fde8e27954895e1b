// Reading and writing files.
#pragma once

#include <string>
#include <string_view>

namespace backflow {

std::string read_file(const std::string& path);

/// Throws "PATH: cannot ACTION the file: " and the reason that errno gives.
[[noreturn]] void fail_on_file(const std::string& path, std::string_view action);

/// The end of a file's name from its last dot, in lower case: ".npz".
std::string file_ending(std::string_view path);

/// A file that appears whole or not at all: it is written under another name, synced, and renamed by commit().
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  void commit();

 private:
  std::string path_;       // As the user gave it.
  std::string target_;     // With links followed.
  std::string temporary_;  // Empty for a device or a pipe, which must not be replaced.
  int descriptor_ = -1;
};

void write_file(const std::string& path, std::string_view bytes);

/// Throws if an OutputFile of that name could not be started.
void check_writable(const std::string& path);

}  // namespace backflow
