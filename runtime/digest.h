// Short texts that stand for large things in checkpoints. They must come out the same in every later version.
#pragma once

#include <backflow/net.h>

#include "runtime/fail.h"

namespace backflow {

/// A CRC-32. Everything that has a length goes in with it, so that different lists cannot run together.
class Digest {
 public:
  void add_bytes(const void* bytes, size_t size);
  void add(std::monostate /*nothing*/) {}
  void add(int64_t number) { add_bytes(&number, sizeof(number)); }
  void add(float number) { add_bytes(&number, sizeof(number)); }
  void add(std::string_view text) {
    add(std::ssize(text));
    add_bytes(text.data(), text.size());
  }
  void add(const Tensor& tensor) {
    add(describe(tensor));
    add_bytes(tensor.bytes(), tensor.byte_size());
  }
  /// Its operators, without their names and scopes.
  void add(const Net& net);
  template <class T>
  void add(const std::vector<T>& list) {
    add(std::ssize(list));
    for (const T& item : list) add(item);
  }

  std::string text() const { return fmt::format("{:08x}", crc_); }

 private:
  uint32_t crc_ = 0;
};

template <class T>
std::string digest_of(const T& value) {
  Digest digest;
  digest.add(value);
  return digest.text();
}

}  // namespace backflow
