#include "runtime/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <system_error>

#include "runtime/fail.h"

namespace backflow {
namespace {

namespace fs = std::filesystem;

// With its final slash.
std::string folder_of(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

// Makes a rename survive a power cut. Some file systems cannot, and the file is whole either way.
void sync_folder(const std::string& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

// The folder of the file that a symbolic link leads to, or nothing if the path is no such link.
fs::path folder_behind_link(const fs::path& path) {
  std::error_code error;
  return fs::is_symlink(path, error) ? fs::canonical(path, error).parent_path() : fs::path();
}

// Its files lie in blobs/ under their checksums, and snapshots/ has links to them.
bool is_link_into_hub_cache(const std::string& path) {
  const fs::path folder = folder_behind_link(path);
  std::error_code ignored;
  return folder.filename() == "blobs" && fs::is_directory(folder.parent_path() / "snapshots", ignored);
}

}  // namespace

void fail_on_file(const std::string& path, std::string_view action) {
  fail("{}: cannot {} the file: {}", path, action, std::generic_category().message(errno));
}

std::string read_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  struct stat status{};
  if (file == nullptr || ::fstat(::fileno(file.get()), &status) != 0) fail_on_file(path, "open");
  // A pipe has no size, so the size is only the first guess.
  std::string bytes(S_ISREG(status.st_mode) ? status.st_size + 1 : BUFSIZ, '\0');
  size_t used = 0;
  while ((used += std::fread(bytes.data() + used, 1, bytes.size() - used, file.get())) == bytes.size()) {
    bytes.resize(2 * used);
  }
  if (std::ferror(file.get()) != 0) fail_on_file(path, "read");
  bytes.resize(used);
  return bytes;
}

std::string file_ending(std::string_view path) {
  const size_t dot = path.find_last_of("./");
  if (dot == std::string_view::npos || path[dot] == '/') return {};
  std::string ending(path.substr(dot));
  for (char& c : ending) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return ending;
}

bool are_links_into_one_folder(const std::string& a, const std::string& b) {
  const fs::path folder = folder_behind_link(a);
  return !folder.empty() && folder == folder_behind_link(b);
}

std::string find_beside(const std::string& owner, const std::string& name, std::string_view role) {
  if (name.empty() || name.find('\0') != std::string::npos) fail("{} has no valid location", role);
  const fs::path relative(name);
  if (relative.is_absolute() || std::find(relative.begin(), relative.end(), "..") != relative.end()) {
    fail("{} {} may lie outside the model's folder", role, quote(name));
  }
  std::error_code error;
  const fs::path folder = fs::canonical(folder_of(owner), error);
  const fs::path path = error ? fs::path() : fs::canonical(folder / relative, error);
  if (error) fail("cannot open {} {}: {}", role, quote(name), error.message());
  const bool is_inside = std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
  if (!is_inside && !are_links_into_one_folder(owner, folder / relative)) {
    fail("{} {} is a link to a file outside the model's folder", role, quote(name));
  }
  if (!fs::is_regular_file(path, error)) fail("{} {} is not a plain file", role, quote(name));
  return path;
}

void refuse_to_write_into_cache(const std::string& path) {
  fail("{}: the file is a link into a cache of downloaded models, which writing it would damage. Choose another name.",
       path);
}

OutputFile::OutputFile(std::string path) : path_(std::move(path)), target_(path_) {
  if (is_link_into_hub_cache(path_)) refuse_to_write_into_cache(path_);
  struct stat older{};
  const bool exists = ::stat(path_.c_str(), &older) == 0;
  if (exists && !S_ISREG(older.st_mode)) {
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor_ < 0) fail_on_file(path_, "write");
    return;
  }
  if (char resolved[PATH_MAX]; exists && ::realpath(path_.c_str(), resolved) != nullptr) target_ = resolved;
  static std::atomic<unsigned> serial = 0;
  do {
    temporary_ = fmt::format("{}.backflow-{}-{}.tmp", folder_of(target_), ::getpid(), serial++);
    descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 && errno == EEXIST);
  if (descriptor_ < 0) fail_on_file(path_, "write");
  if (exists) ::fchmod(descriptor_, older.st_mode & 0777);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_on_file(path_, "write");
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::write(const ByteSource& bytes) {
  bytes.pour([this](std::string_view part) { write(part); });
}

void OutputFile::seek(int64_t offset) {
  if (::lseek(descriptor_, offset, SEEK_SET) < 0) fail_on_file(path_, "write");
}

void OutputFile::commit() {
  if (temporary_.empty()) return;
  if (::fsync(descriptor_) != 0 || ::close(std::exchange(descriptor_, -1)) != 0 ||
      ::rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_on_file(path_, "write");
  }
  temporary_.clear();
  sync_folder(folder_of(target_));
}

void write_file(const std::string& path, std::string_view bytes) { write_file(path, ByteSource::of_view(bytes)); }

void write_file(const std::string& path, const ByteSource& bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.commit();
}

void check_writable(const std::string& path) {
  // Opening and closing a pipe would end it for its reader.
  if (struct stat status{}; ::stat(path.c_str(), &status) == 0 && S_ISFIFO(status.st_mode)) return;
  const OutputFile abandoned(path);
}

}  // namespace backflow
