// Writing an .npz archive. libzip neither syncs the files that it writes nor takes a descriptor, so it is given
// callbacks: one reads each entry from its tensor, and one writes the archive to the file.
#include <zip.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <exception>
#include <memory>
#include <tuple>

#include "data/formats.h"
#include "runtime/fail.h"

namespace backflow::data {
namespace {

// No exception may pass through libzip, so it waits in `fault`.
template <class Handler>
zip_int64_t answer(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
  auto& handler = *static_cast<Handler*>(state);
  if (command == ZIP_SOURCE_ERROR) return zip_error_to_data(&handler.error, data, length);
  try {
    return handler.handle(command, {static_cast<char*>(data), length});
  } catch (...) {
    handler.fault = std::current_exception();
    zip_error_set(&handler.error, ZIP_ER_INTERNAL, 0);
    return -1;
  }
}

struct EntryBytes {
  zip_int64_t handle(zip_source_cmd_t command, std::span<char> data) {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_READABLE;
      case ZIP_SOURCE_STAT: {
        auto& facts = *reinterpret_cast<zip_stat_t*>(data.data());
        facts.size = bytes.size();
        facts.valid |= ZIP_STAT_SIZE;
        return sizeof(facts);
      }
      case ZIP_SOURCE_OPEN:
        position = 0;
        return 0;
      case ZIP_SOURCE_READ:
        data = data.first(std::min(data.size(), bytes.size() - position));
        bytes.read(std::exchange(position, position + data.size()), data);
        return std::ssize(data);
      default:
        return 0;
    }
  }

  ByteSource bytes;
  std::exception_ptr& fault;
  size_t position = 0;
  zip_error_t error{};
};

// libzip goes back to each entry's header when it knows the checksum. So a pipe gets nothing until the end.
struct ArchiveBytes {
  zip_int64_t handle(zip_source_cmd_t command, std::span<char> data) {
    constexpr size_t kMostPending = size_t{1} << 18;
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_WRITABLE;
      case ZIP_SOURCE_STAT:
        zip_error_set(&error, ZIP_ER_READ, ENOENT);  // The archive is a new one.
        return -1;
      case ZIP_SOURCE_WRITE:
        pending.replace(position - pending_at, data.size(), data.data(), data.size());
        position += data.size();
        size = std::max(size, position);
        if (pending.size() > kMostPending && file.can_seek()) flush();
        return std::ssize(data);
      case ZIP_SOURCE_TELL_WRITE:
        return static_cast<zip_int64_t>(position);
      case ZIP_SOURCE_SEEK_WRITE: {
        const zip_int64_t target = zip_source_seek_compute_offset(position, size, data.data(), data.size(), &error);
        if (target < 0) return -1;
        position = target;
        if (file.can_seek()) flush();
        return 0;
      }
      case ZIP_SOURCE_COMMIT_WRITE:
        flush();
        return 0;
      default:
        return 0;
    }
  }

  void flush() {
    if (file.can_seek()) file.seek(static_cast<int64_t>(pending_at));
    file.write(pending);
    pending.clear();
    pending_at = position;
  }

  OutputFile& file;
  std::exception_ptr& fault;
  std::string pending;
  size_t pending_at = 0;
  size_t position = 0;
  size_t size = 0;
  zip_error_t error{};
};

// Returns whether libzip took it.
bool add_entry(zip_t* archive, const std::string& name, EntryBytes& entry) {
  if (name.find('\0') != std::string::npos) fail("an .npz file cannot hold the name {}", quote(name));
  zip_source_t* const source = zip_source_function(archive, answer<EntryBytes>, &entry);
  const int64_t index = source == nullptr ? -1 : zip_file_add(archive, (name + ".npy").c_str(), source, 0);
  if (index < 0) zip_source_free(source);
  // A fixed date, 1 January 1980, makes equal tensors give equal files.
  constexpr uint16_t kDate = 1 << 5 | 1;
  return index >= 0 && zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0 &&
         zip_file_set_dostime(archive, index, 0, kDate, 0) == 0;
}

}  // namespace

void write_npz(const NamedTensors& named, OutputFile& file) {
  constexpr std::string_view kEmptyArchive{"PK\x05\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0", 22};
  if (named.tensors.empty()) return file.write(kEmptyArchive);  // libzip would write nothing.
  std::exception_ptr fault;
  ArchiveBytes output{file, fault};
  std::deque<EntryBytes> entries;
  zip_source_t* const source = zip_source_function_create(answer<ArchiveBytes>, &output, nullptr);
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      zip_open_from_source(source, ZIP_CREATE | ZIP_TRUNCATE, nullptr), zip_discard);
  if (archive == nullptr) {
    zip_source_free(source);
    throw std::bad_alloc();
  }
  const auto check = [&](bool succeeded) {
    if (fault) std::rethrow_exception(fault);
    if (!succeeded) fail("cannot make the archive: {}", zip_strerror(archive.get()));
  };
  for (const auto& [name, tensor] : named.tensors) {
    entries.push_back({npy_file(tensor, half_of(named.halves, name, tensor.dtype())), fault});
    check(add_entry(archive.get(), name, entries.back()));
  }
  const bool is_closed = zip_close(archive.get()) == 0;
  if (is_closed) std::ignore = archive.release();
  check(is_closed);
}

}  // namespace backflow::data
