// Bytes that are fetched only when they are wanted, so that a model passes between files and tensors without a copy.
#pragma once

#include <backflow/tensor.h>

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace backflow {

/// Copies and parts of a source keep alive whatever it reads from.
class ByteSource {
 public:
  using Read = std::function<void(size_t offset, std::span<char> to)>;

  ByteSource() = default;
  ByteSource(size_t size, Read read);

  /// The file stays open, so another that is renamed over it changes nothing. A pipe is read at once.
  static ByteSource of_file(const std::string& path);
  static ByteSource of_text(std::string text);
  static ByteSource of_tensor(const Tensor& tensor);
  /// The caller keeps the bytes alive.
  static ByteSource of_view(std::string_view bytes);
  static ByteSource joined(std::vector<ByteSource> parts);

  size_t size() const { return size_; }
  /// Ends early if the source does.
  ByteSource part(size_t offset, size_t count) const;
  void read(size_t offset, std::span<char> to) const;
  std::string text() const;
  /// The source must have just the bytes of such a tensor. Any byte but 0 is a true bool.
  Tensor tensor(DType dtype, const Shape& shape) const;
  /// Hands over all bytes in order, a few at a time.
  void pour(const std::function<void(std::string_view)>& take) const;

  /// Reads only as far as the first difference.
  friend bool operator==(const ByteSource& a, const ByteSource& b);

 private:
  std::shared_ptr<const Read> read_;
  size_t start_ = 0;
  size_t size_ = 0;
};

/// A new tensor whose bytes `fill` writes, in order and a part at a time. Any byte but 0 is a true bool.
Tensor filled_tensor(DType dtype, const Shape& shape, const ByteSource::Read& fill);

}  // namespace backflow
