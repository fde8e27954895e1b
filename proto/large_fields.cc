#include "proto/large_fields.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <random>
#include <utility>

#include "runtime/fail.h"

namespace backflow::proto {
namespace {

namespace io = google::protobuf::io;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr size_t kLeastHeld = 1024;

struct StandIn {
  std::array<uint32_t, 3> mark;
  uint32_t index;
};

// Drawn at random, so that no file's own bytes pass for a stand-in. It never reaches a file.
const std::array<uint32_t, 3>& mark_of_stand_ins() {
  static const std::array<uint32_t, 3> mark = [] {
    std::random_device random;
    return std::array<uint32_t, 3>{random(), random(), random()};
  }();
  return mark;
}

bool holds_elements(const google::protobuf::FieldDescriptor& field) {
  return field.name() == "raw_data" || field.name() == "float_data" || field.name() == "double_data";
}

ByteSource varint(uint64_t number) {
  std::array<uint8_t, 10> bytes{};
  return ByteSource::of_text({bytes.data(), io::CodedOutputStream::WriteVarint64ToArray(number, bytes.data())});
}

// Protobuf is not written for exceptions. A fault ends the input here, and shows again when the bytes are read whole.
class SkippingInput : public io::CopyingInputStream {
 public:
  explicit SkippingInput(const ByteSource& bytes) : bytes_(bytes) {}

  int Read(void* to, int most) override {
    const size_t start = position_;
    const int count = Skip(most);
    try {
      bytes_.read(start, {static_cast<char*>(to), static_cast<size_t>(count)});
    } catch (const Error&) {
      return -1;
    }
    return count;
  }

  int Skip(int most) override {
    const size_t count = std::min<size_t>(most, bytes_.size() - position_);
    position_ += count;
    return static_cast<int>(count);
  }

 private:
  const ByteSource& bytes_;
  size_t position_ = 0;
};

// Swaps the elements of tensors in a binary message for other bytes, and mends the lengths of the messages around them.
class Splicer {
 public:
  using Swap = std::function<std::optional<ByteSource>(const ByteSource& elements)>;

  // Fields of fewer than `least` bytes are passed over.
  Splicer(const ByteSource& bytes, size_t least, Swap swap)
      : bytes_(bytes), least_(least), swap_(std::move(swap)), source_(bytes), blocks_(&source_), input_(&blocks_) {}

  // A message that it cannot follow stays as it is, for the parser to judge.
  ByteSource spliced(const Message& type) && {
    if (!walk(*type.GetDescriptor(), bytes_.size(), deepest_message())) return bytes_;
    std::vector<ByteSource> parts;
    size_t done = 0;
    for (Edit& edit : edits_) {
      parts.push_back(bytes_.part(done, edit.begin - done));
      parts.push_back(std::move(edit.bytes));
      done = edit.end;
    }
    parts.push_back(bytes_.part(done, SIZE_MAX));
    return ByteSource::joined(std::move(parts));
  }

 private:
  struct Edit {
    size_t begin;
    size_t end;
    ByteSource bytes;
  };

  size_t position() const { return input_.CurrentPosition(); }

  void set(size_t slot, ByteSource bytes) {
    growth_ += bytes.size() - (edits_[slot].end - edits_[slot].begin);
    edits_[slot].bytes = std::move(bytes);
  }

  bool walk(const google::protobuf::Descriptor& type, size_t end, int depth_left) {
    const size_t edits_before = edits_.size();
    int lists = 0;
    uint32_t last_tag = 0;
    const google::protobuf::FieldDescriptor* field = nullptr;
    bool is_list = false;
    while (position() < end) {
      const uint32_t tag = input_.ReadTag();
      // An init net repeats one tag for each of its millions of floats.
      if (std::exchange(last_tag, tag) != tag) {
        field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
        is_list = field != nullptr && field->is_repeated() && holds_elements(*field);
      }
      if (is_list) ++lists;
      const bool has_length = field != nullptr && Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
      if (!(has_length ? walk_field(*field, end, depth_left) : Wire::SkipField(&input_, tag))) return false;
    }
    // The parser joins a list that comes in parts, which would bury a stand-in.
    return position() == end && (lists < 2 || edits_.size() == edits_before);
  }

  bool walk_field(const google::protobuf::FieldDescriptor& field, size_t end, int depth_left) {
    const size_t length_at = position();
    uint64_t length = 0;
    if (!input_.ReadVarint64(&length) || position() > end || length > end - position()) return false;
    if (length < least_) return input_.Skip(static_cast<int>(length));
    const size_t start = position();
    const size_t slot = edits_.size();
    const size_t growth_before = growth_;
    edits_.push_back({length_at, start});
    if (field.message_type() != nullptr) {
      if (depth_left == 0 || !walk(*field.message_type(), start + length, depth_left - 1)) return false;
    } else {
      if (!input_.Skip(static_cast<int>(length))) return false;
      if (auto other = holds_elements(field) ? swap_(bytes_.part(start, length)) : std::nullopt) {
        edits_.push_back({start, start + length});
        set(slot + 1, std::move(*other));
      }
    }
    edits_.size() == slot + 1 ? edits_.pop_back() : set(slot, varint(length + growth_ - growth_before));
    return true;
  }

  const ByteSource& bytes_;
  size_t least_;
  Swap swap_;
  SkippingInput source_;
  io::CopyingInputStreamAdaptor blocks_;
  io::CodedInputStream input_;
  std::vector<Edit> edits_;  // In the order of their places.
  size_t growth_ = 0;        // By all edits so far. It wraps around where they shrink the message.
};

}  // namespace

bool LargeFields::parse(const ByteSource& bytes, Message& message) {
  checked_size(bytes.size());
  const auto stand_in = [&](const ByteSource& elements) { return ByteSource::of_text(hold(elements)); };
  return parse_binary(Splicer(bytes, kLeastHeld, stand_in).spliced(message).text(), message);
}

ByteSource LargeFields::print(const Message& message) const {
  ByteSource bytes = ByteSource::of_text(print_binary(message));
  if (held_.empty() || bytes.size() < sizeof(StandIn)) return bytes;
  const auto restore = [&](const ByteSource& field) {
    return field.size() == sizeof(StandIn) ? behind(field.text()) : std::nullopt;
  };
  ByteSource whole = Splicer(bytes, sizeof(StandIn), restore).spliced(message);
  const std::string_view mark(reinterpret_cast<const char*>(mark_of_stand_ins().data()), sizeof(StandIn::mark));
  if (whole.size() == bytes.size() && bytes.text().find(mark) != std::string::npos) {
    fail("the model cannot be written: it has a tensor with two lists of elements, or is nested too deep");
  }
  return whole;
}

std::string LargeFields::hold(const ByteSource& bytes) {
  if (bytes.size() < kLeastHeld) return bytes.text();
  const StandIn stand_in{mark_of_stand_ins(), static_cast<uint32_t>(held_.size())};
  held_.push_back(bytes);
  return {reinterpret_cast<const char*>(&stand_in), sizeof(stand_in)};
}

ByteSource LargeFields::bytes_of(std::string_view field) const {
  return behind(field).value_or(ByteSource::of_view(field));
}

std::optional<ByteSource> LargeFields::behind(std::string_view field) const {
  StandIn stand_in{};
  if (field.size() != sizeof(stand_in)) return {};
  std::memcpy(&stand_in, field.data(), sizeof(stand_in));
  return stand_in.mark == mark_of_stand_ins() ? std::optional(held_.at(stand_in.index)) : std::nullopt;
}

}  // namespace backflow::proto
