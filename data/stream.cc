#include "data/stream.h"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow::data {

size_t Stream::fill(char* to, size_t count) {
  size_t done = peeked_.copy(to, count);
  peeked_.erase(0, done);
  while (done < count) {
    stop_if_cancelled();
    const size_t got = read_some(to + done, count - done);
    if (got == 0) break;
    done += got;
  }
  return done;
}

std::string_view Stream::peek(size_t count) {
  std::string bytes(count, '\0');
  peeked_.insert(0, bytes.data(), fill(bytes.data(), count));
  return std::string_view(peeked_).substr(0, count);
}

std::string Stream::read(size_t count) {
  std::string bytes(count, '\0');
  if (fill(bytes.data(), count) < count) fail("the file is cut short in its header");
  return bytes;
}

uint64_t Stream::read_integer(size_t bytes, std::endian order) {
  std::string digits = read(bytes);
  if (order == std::endian::little) std::ranges::reverse(digits);
  uint64_t value = 0;
  for (const char digit : digits) value = value << 8 | static_cast<uint8_t>(digit);
  return value;
}

Tensor Stream::read_tensor(DType dtype, const Shape& shape, std::endian order, std::optional<Half> half) {
  const size_t width = half ? 2 : size_of(dtype);
  const auto next = [&](size_t offset, std::span<char> to) {
    if (const size_t got = fill(to.data(), to.size()); got < to.size()) {
      fail("the file is cut short: {}{} needs {} bytes, and {} are there", half ? to_string(*half) : to_string(dtype),
           to_string(shape), shape.size() * width, offset + got);
    }
    if (order == std::endian::native || width == 1) return;
    for (size_t at = 0; at < to.size(); at += width) std::ranges::reverse(to.subspan(at, width));
  };
  return half ? widened_tensor(*half, shape, next) : filled_tensor(dtype, shape, next);
}

std::string Stream::read_rest() {
  constexpr size_t kChunk = size_t{1} << 16;
  std::string bytes;
  size_t used = 0;
  while (used == bytes.size()) {
    // Whoever splits the text needs several times as much again.
    if (std::cmp_greater(used, limit(Limit::kMemoryBytes) / 4)) {
      fail_at_limit(Limit::kMemoryBytes, "the text is too large to work on in memory");
    }
    bytes.resize(used + kChunk);
    used += fill(bytes.data() + used, kChunk);
  }
  bytes.resize(used);
  return bytes;
}

void Stream::expect_end() {
  if (!peek(1).empty()) fail("there is more data than the header describes");
}

FileStream::FileStream(const std::string& path) : file_(gzopen(path.c_str(), "rbe")) {
  if (file_ == nullptr) fail_on_file(path, "open");
  gzbuffer(file_, 1U << 16);
}

FileStream::~FileStream() { gzclose(file_); }

size_t FileStream::read_some(char* to, size_t count) {
  constexpr size_t kMostAtOnce = size_t{1} << 24;  // So that the limit is noticed in time.
  const int got = gzread(file_, to, std::min(count, kMostAtOnce));
  int status = Z_OK;
  gzerror(file_, &status);
  if (status == Z_ERRNO) fail("cannot read the file: {}", std::generic_category().message(errno));
  if (status != Z_OK) fail("the gzip data is {}", status == Z_BUF_ERROR ? "cut short" : "damaged");
  if (gzdirect(file_) == 0) count_unpacked(unpacked_, got);
  return got;
}

void count_unpacked(int64_t& total, int64_t bytes) {
  total += bytes;
  if (total > limit(Limit::kDecompressedBytes))
    fail_at_limit(Limit::kDecompressedBytes, "the file unpacks to too many bytes");
}

}  // namespace backflow::data
