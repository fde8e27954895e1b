// Reading and writing files.
#pragma once

#include <string>
#include <string_view>

#include "runtime/byte_source.h"

namespace backflow {

std::string read_file(const std::string& path);

/// Throws "PATH: cannot ACTION the file: " and the reason that errno gives.
[[noreturn]] void fail_on_file(const std::string& path, std::string_view action);

/// The end of a file's name from its last dot, in lower case: ".npz".
std::string file_ending(std::string_view path);

/// The real path of the file that `owner` calls `name`, which must lie inside its folder. The one exception is a cache
/// such as Hugging Face's, in which both are links into one folder. `role` starts the messages: "the shard".
std::string find_beside(const std::string& owner, const std::string& name, std::string_view role);

/// Whether both are symbolic links, to files of one folder.
bool are_links_into_one_folder(const std::string& a, const std::string& b);

/// Throws the error for an output file that would be written through such a link.
[[noreturn]] void refuse_to_write_into_cache(const std::string& path);

/// A file that appears whole or not at all: it is written under another name, synced, and renamed by commit().
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  void write(const ByteSource& bytes);
  /// A device or a pipe cannot.
  bool can_seek() const { return !temporary_.empty(); }
  void seek(int64_t offset);
  void commit();

 private:
  std::string path_;       // As the user gave it.
  std::string target_;     // With links followed.
  std::string temporary_;  // Empty for a device or a pipe, which must not be replaced.
  int descriptor_ = -1;
};

void write_file(const std::string& path, std::string_view bytes);
void write_file(const std::string& path, const ByteSource& bytes);

/// Throws if an OutputFile of that name could not be started.
void check_writable(const std::string& path);

}  // namespace backflow
