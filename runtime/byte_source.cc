#include "runtime/byte_source.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "runtime/bounds.h"
#include "runtime/buffer_pool.h"
#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow {
namespace {

// Small enough to stay in the cache between the step that makes the bytes and the one that takes them.
constexpr size_t kBytesAtOnce = size_t{1} << 18;

void read_at(int descriptor, size_t offset, std::span<char> to) {
  while (!to.empty()) {
    const ssize_t got = ::pread(descriptor, to.data(), to.size(), static_cast<off_t>(offset));
    if (got == 0) fail("the file became shorter while it was read");
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail("cannot read the file: {}", std::generic_category().message(errno));
    offset += got;
    to = to.subspan(got);
  }
}

}  // namespace

ByteSource::ByteSource(size_t size, Read read) : read_(std::make_shared<const Read>(std::move(read))), size_(size) {}

ByteSource ByteSource::of_file(const std::string& path) {
  struct stat status{};
  // The files of /proc claim to be empty.
  if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0) {
    return of_text(read_file(path));
  }
  std::FILE* const opened = std::fopen(path.c_str(), "rbe");
  if (opened == nullptr) fail_on_file(path, "open");
  const std::shared_ptr<std::FILE> file(opened, [](std::FILE* open) { std::fclose(open); });
  if (::fstat(::fileno(opened), &status) != 0) fail_on_file(path, "open");
  return {static_cast<size_t>(status.st_size),
          [file](size_t offset, std::span<char> to) { read_at(::fileno(file.get()), offset, to); }};
}

ByteSource ByteSource::of_text(std::string text) {
  const size_t size = text.size();
  return {size,
          [text = std::move(text)](size_t offset, std::span<char> to) { text.copy(to.data(), to.size(), offset); }};
}

ByteSource ByteSource::of_tensor(const Tensor& tensor) {
  return {tensor.byte_size(), [tensor](size_t offset, std::span<char> to) {
            std::copy_n(static_cast<const char*>(tensor.bytes()) + offset, to.size(), to.data());
          }};
}

ByteSource ByteSource::of_view(std::string_view bytes) {
  return {bytes.size(), [bytes](size_t offset, std::span<char> to) { bytes.copy(to.data(), to.size(), offset); }};
}

ByteSource ByteSource::joined(std::vector<ByteSource> parts) {
  std::vector<size_t> ends;
  ends.reserve(parts.size());
  size_t size = 0;
  for (const ByteSource& one : parts) ends.push_back(size += one.size());
  return {size, [parts = std::move(parts), ends = std::move(ends)](size_t offset, std::span<char> to) {
            for (size_t i = std::ranges::upper_bound(ends, offset) - ends.begin(); !to.empty(); ++i) {
              const size_t count = std::min(to.size(), ends[i] - offset);
              parts[i].read(parts[i].size() - (ends[i] - offset), to.first(count));
              offset += count;
              to = to.subspan(count);
            }
          }};
}

ByteSource ByteSource::part(size_t offset, size_t count) const {
  ByteSource result = *this;
  offset = std::min(offset, size_);
  result.start_ += offset;
  result.size_ = std::min(count, size_ - offset);
  return result;
}

void ByteSource::read(size_t offset, std::span<char> to) const {
  if (offset > size_ || to.size() > size_ - offset) fail("the data is cut short");
  if (!to.empty()) (*read_)(start_ + offset, to);
}

std::string ByteSource::text() const {
  std::string bytes(size_, '\0');
  read(0, bytes);
  return bytes;
}

Tensor ByteSource::tensor(DType dtype, const Shape& shape) const {
  return filled_tensor(dtype, shape, [this](size_t offset, std::span<char> to) { read(offset, to); });
}

void ByteSource::pour(const std::function<void(std::string_view)>& take) const {
  std::string bytes;
  for (size_t offset = 0; offset < size_; offset += bytes.size()) {
    bytes.resize(std::min(kBytesAtOnce, size_ - offset));
    read(offset, bytes);
    take(bytes);
  }
}

bool operator==(const ByteSource& a, const ByteSource& b) {
  if (a.size() != b.size()) return false;
  // Most that differ do so at once.
  for (size_t offset = 0, count = 64; offset < a.size(); offset += count, count = std::min(8 * count, kBytesAtOnce)) {
    if (a.part(offset, count).text() != b.part(offset, count).text()) return false;
  }
  return true;
}

Tensor filled_tensor(DType dtype, const Shape& shape, const ByteSource::Read& fill) {
  constexpr size_t kPart = size_t{2} << 20;
  Tensor tensor = Tensor::uninitialized(dtype, shape);
  const std::span bytes(static_cast<char*>(tensor.mutable_bytes()), tensor.byte_size());
  for (size_t offset = 0; offset < bytes.size(); offset += kPart) {
    stop_if_cancelled();
    const std::span<char> part = bytes.subspan(offset, std::min(kPart, bytes.size() - offset));
    prepare_pages(part.data(), part.size());
    fill(offset, part);
    if (dtype != DType::kBool) continue;
    for (char& byte : part) byte = static_cast<char>(byte != 0);
  }
  return tensor;
}

}  // namespace backflow
