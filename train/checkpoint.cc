#include "train/checkpoint.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <system_error>

#include "runtime/fail.h"
#include "train/fingerprint.h"

namespace backflow {
namespace {

constexpr int64_t kVersion = 2;
constexpr const char* kVersionKey = "backflow_checkpoint";
constexpr const char* kChecksumKey = "checksum";
constexpr std::string_view kNameStart = "checkpoint-";

[[noreturn]] void fail_on_folder(const std::string& path, std::string_view action, int code = errno) {
  fail("{}: cannot {} the folder for checkpoints: {}", path, action, std::generic_category().message(code));
}

// The number after `start`, or -1.
int64_t number_after(std::string_view text, std::string_view start) {
  int64_t number = -1;
  if (text.starts_with(start)) std::from_chars(text.data() + start.size(), text.data() + text.size(), number);
  return number;
}

std::string name_for(int64_t step) { return fmt::format("{}{:09}.safetensors", kNameStart, step); }

std::vector<std::string> names_in(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(folder.c_str()), ::closedir);
  if (listing == nullptr) fail_on_folder(folder, "read");
  std::vector<std::string> names;
  while (const dirent* entry = ::readdir(listing.get())) names.emplace_back(entry->d_name);
  return names;
}

// Returns whether the last part of the path is new.
bool make_folders(const std::string& path) {
  for (size_t slash = path.find('/', 1); slash < path.size() - 1; slash = path.find('/', slash + 1)) {
    ::mkdir(path.substr(0, slash).c_str(), 0777);
  }
  if (::mkdir(path.c_str(), 0777) == 0) return true;
  if (errno != EEXIST) fail_on_folder(path, "make");
  return false;
}

// Leaves the texts in the checkpoint even if it throws.
void read_whole(Checkpoint& checkpoint) {
  data::FileStream stream(checkpoint.path);
  if (!data::is_safetensors(stream.peek(data::kSignatureSize))) fail("it is not a safetensors file");
  checkpoint.tensors = data::read_safetensors(stream, &checkpoint.texts);
  const int64_t version = number_after(checkpoint.texts[kVersionKey], "");
  if (version < 1 || version > kVersion) fail("it does not say that it is a checkpoint");
  const auto stated = checkpoint.texts.extract(kChecksumKey);
  if (!stated || stated.mapped() != checksum(checkpoint.texts, checkpoint.tensors)) fail("its checksum is wrong");
}

}  // namespace

CheckpointFolder::CheckpointFolder(std::string path) : path_(std::move(path)), was_made_(make_folders(path_)) {
  if (::access(path_.c_str(), W_OK) != 0) fail_on_folder(path_, "write to");
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ < 0) fail_on_folder(path_, "open");
  // The system lets go of this lock however the process ends, so none is ever stale.
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return;
  const int code = errno;
  ::close(descriptor_);
  if (code != EWOULDBLOCK) fail_on_folder(path_, "lock", code);
  fail("{}: another run is keeping its checkpoints in this folder. Wait for it to end, or choose another.", path_);
}

CheckpointFolder::~CheckpointFolder() {
  if (was_made_) ::rmdir(path_.c_str());  // Only if it is still empty.
  ::close(descriptor_);
}

std::string CheckpointFolder::file_for(int64_t step) const {
  return path_ + (path_.ends_with('/') ? "" : "/") + name_for(step);
}

// The newest first.
std::vector<int64_t> CheckpointFolder::steps() const {
  std::vector<int64_t> found;
  for (const std::string& name : names_in(path_)) {
    const int64_t step = number_after(name, kNameStart);
    if (step >= 0 && name == name_for(step)) found.push_back(step);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

// What an OutputFile leaves when its process is killed.
void CheckpointFolder::remove_unfinished_files() const {
  for (const std::string& name : names_in(path_)) {
    const auto writer = static_cast<pid_t>(number_after(name, ".backflow-"));
    if (writer > 0 && name.ends_with(".tmp") && ::kill(writer, 0) != 0 && errno == ESRCH) {
      ::unlinkat(descriptor_, name.c_str(), 0);
    }
  }
}

std::optional<Checkpoint> CheckpointFolder::newest(const std::function<void(const std::string&)>& warn) {
  remove_unfinished_files();
  const std::vector<int64_t> candidates = steps();
  for (const int64_t step : candidates) {
    Checkpoint checkpoint{.path = file_for(step)};
    try {
      read_whole(checkpoint);
      last_good_ = step;
      return checkpoint;
    } catch (const Error& error) {
      if (const int64_t version = number_after(checkpoint.texts[kVersionKey], ""); version > kVersion) {
        fail("{}: the checkpoint has format version {}, and this Backflow reads up to {}. Use a newer one.",
             checkpoint.path, version, kVersion);
      }
      const std::string fault = fmt::format("{}: the checkpoint is damaged: {}", checkpoint.path, error.what());
      if (step == candidates.back()) fail("{}. There is no older one; to start afresh, empty the folder.", fault);
      warn(fault + ". Trying the one before it.");
    }
  }
  return std::nullopt;
}

void CheckpointFolder::write(int64_t step, data::Metadata texts, const TensorMap& tensors) {
  texts[kVersionKey] = std::to_string(kVersion);
  std::string sum = checksum(texts, tensors);
  texts[kChecksumKey] = std::move(sum);
  try {
    OutputFile file(file_for(step));
    data::write_safetensors_with(texts, tensors, file);
    file.commit();
  } catch (const Error& error) {
    if (last_good_ < 0) throw;
    fail(error, "{}. The checkpoint of step {} is whole, and the run can resume from it.", error.what(), last_good_);
  }
  for (const int64_t older : steps()) {
    if (older < step && older != last_good_) ::unlink(file_for(older).c_str());
  }
  last_good_ = step;
}

}  // namespace backflow
