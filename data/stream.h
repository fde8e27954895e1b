// Bytes that are read once, in order, so that an array goes straight into its tensor.
#pragma once

#include <backflow/tensor.h>

#include <bit>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/half.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib names it.

namespace backflow::data {

static_assert(std::endian::native == std::endian::little, "the writers copy a tensor's bytes as they are");

class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// The next `count` bytes, or all that are left, without consuming them.
  std::string_view peek(size_t count);
  /// These throw if the stream ends early.
  std::string read(size_t count);
  uint64_t read_integer(size_t bytes, std::endian order);
  /// With `half`, the elements have that format and `dtype` is float32.
  Tensor read_tensor(DType dtype, const Shape& shape, std::endian order, std::optional<Half> half = {});
  std::string read_rest();
  /// Throws if bytes are left. Checksums are verified here too.
  void expect_end();

 private:
  /// Returns 0 only at the end.
  virtual size_t read_some(char* to, size_t count) = 0;
  size_t fill(char* to, size_t count);

  std::string peeked_;
};

/// A file, unpacked on the way if it is gzipped.
class FileStream final : public Stream {
 public:
  explicit FileStream(const std::string& path);
  ~FileStream() override;

 private:
  size_t read_some(char* to, size_t count) override;

  gzFile_s* file_;
  int64_t unpacked_ = 0;
};

/// Adds to what one file has unpacked to, and throws if that is more than the limit.
void count_unpacked(int64_t& total, int64_t bytes);

inline std::string_view bytes_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.bytes()), tensor.byte_size()};
}

}  // namespace backflow::data
