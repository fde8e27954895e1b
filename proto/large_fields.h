// Messages whose tensors' elements stay where they are, in a file or in a Tensor, and never enter protobuf.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/formats.h"
#include "runtime/byte_source.h"

namespace backflow::proto {

/// In the message, a large `raw_data`, `float_data` or `double_data` holds 16 bytes that stand in for its own. This
/// knows what each stands for.
class LargeFields {
 public:
  /// As parse_binary().
  [[nodiscard]] bool parse(const ByteSource& bytes, Message& message);
  /// As print_binary() would print the message if it held all its bytes. It may exceed protobuf's 2 GiB.
  ByteSource print(const Message& message) const;

  /// What to put in a `raw_data`: a stand-in, or the bytes if they are few.
  std::string hold(const ByteSource& bytes);
  /// The bytes of a `raw_data`. Few bytes are still the message's.
  ByteSource bytes_of(std::string_view field) const;
  /// The bytes that a field stands in for, if it does.
  std::optional<ByteSource> behind(std::string_view field) const;
  template <class T>
  std::optional<ByteSource> behind(const google::protobuf::RepeatedField<T>& list) const {
    if (list.empty()) return {};
    return behind(std::string_view(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T)));
  }

 private:
  std::vector<ByteSource> held_;
};

}  // namespace backflow::proto
