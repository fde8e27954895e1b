#include "proto/formats.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/stubs/common.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <tuple>

#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/file_kinds.h"
#include "runtime/text.h"

namespace backflow::proto {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

// Protobuf is not written for exceptions, so a cancelled parser is told that its input has ended.
class CancellableInput : public pb::io::ZeroCopyInputStream {
 public:
  explicit CancellableInput(std::string_view bytes) : blocks_(bytes.data(), checked_size(bytes.size()), 1 << 20) {}

  bool Next(const void** data, int* size) override { return !cancellation_flag() && blocks_.Next(data, size); }
  void BackUp(int count) override { blocks_.BackUp(count); }
  bool Skip(int count) override { return blocks_.Skip(count); }
  int64_t ByteCount() const override { return blocks_.ByteCount(); }

 private:
  pb::io::ArrayInputStream blocks_;
};

class FirstError : public pb::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, pb::io::ColumnNumber /*column*/, absl::string_view message) override {
#else
  void AddError(int line, pb::io::ColumnNumber /*column*/, const std::string& message) override {
#endif
    if (error) return;
    error = SyntaxError{.line = line + 1, .message = visible(message)};  // It may repeat a token of the file.
  }

  std::optional<SyntaxError> error;
};

// Rewords protobuf's `Message type "T" has no field named "F".`, and adds the nearest field.
std::string with_suggestion(const std::string& complaint, const pb::DescriptorPool& pool) {
  constexpr std::string_view kStart = "Message type \"";
  constexpr std::string_view kMiddle = "\" has no field named \"";
  const size_t middle = complaint.find(kMiddle);
  if (!complaint.starts_with(kStart) || middle == std::string::npos) return complaint;
  const pb::Descriptor* type = pool.FindMessageTypeByName(complaint.substr(kStart.size(), middle - kStart.size()));
  if (type == nullptr) return complaint;
  const size_t begin = middle + kMiddle.size();
  const std::string name = complaint.substr(begin, complaint.rfind('"') - begin);
  if (const std::string_view kind = recognise_text_field(name); type->name() == "NetDef" && !kind.empty()) {
    return fmt::format("NetDef has no field {}, so the file seems to be {}", quote(name), kind);
  }
  std::vector<std::string> fields(type->field_count());
  for (int i = 0; i < type->field_count(); ++i) fields[i] = type->field(i)->name();
  return fmt::format("{} has no field {}.{}", type->name(), quote(name), did_you_mean(name, fields));
}

// Protobuf's own printer spends a line on every field, and indents without bound.
class TextPrinter {
 public:
  explicit TextPrinter(const pb::Descriptor* block_type) : block_type_(block_type) {}

  std::string print(const Message& message) && {
    print_fields(message);
    if (!text_.empty()) text_ += '\n';
    return std::move(text_);
  }

 private:
  static constexpr int kMaxIndent = 16;  // So that the size of the text is linear in the depth.

  void start_line() {
    if (!text_.empty()) text_ += '\n';
    text_.append(2 * std::min(depth_, kMaxIndent), ' ');
  }

  void print_fields(const Message& message) {
    const pb::Descriptor* type = message.GetDescriptor();
    const pb::Reflection& reflection = *message.GetReflection();
    if (const pb::UnknownFieldSet& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
      fail("field {} of a {} is unknown to Backflow and has no text form; a .pb file would keep it",
           unknown.field(0).number(), type->name());
    }
    for (int i = 0; i < type->field_count(); ++i) {
      const Field* field = type->field(i);
      const int count = field->is_repeated() ? reflection.FieldSize(message, field)
                                             : static_cast<int>(reflection.HasField(message, field));
      const bool as_list = count > 1 && field->is_packable();
      for (int index = 0; index < count; ++index) {
        if (as_list && index > 0) {
          text_ += ", ";
        } else {
          type == block_type_ ? start_line() : text_.push_back(' ');
          text_ += field->name();
          text_ += field->message_type() != nullptr ? " " : as_list ? ": [" : ": ";
        }
        print_value(message, field, index);
      }
      if (as_list) text_ += ']';
    }
  }

  void print_value(const Message& message, const Field* field, int index) {
    const pb::Reflection& from = *message.GetReflection();
    const bool repeated = field->is_repeated();
    std::string value;
    switch (field->cpp_type()) {
      case Field::CPPTYPE_MESSAGE:
        return print_message(repeated ? from.GetRepeatedMessage(message, field, index)
                                      : from.GetMessage(message, field));
      case Field::CPPTYPE_STRING:
        return print_string(repeated ? from.GetRepeatedStringReference(message, field, index, &value)
                                     : from.GetStringReference(message, field, &value));
      case Field::CPPTYPE_FLOAT:
        return print_float(repeated ? from.GetRepeatedFloat(message, field, index) : from.GetFloat(message, field));
      default:
        scalars_.PrintFieldValueToString(message, field, repeated ? index : -1, &value);
        text_ += value;
    }
  }

  void print_message(const Message& message) {
    const bool is_block = message.GetDescriptor() == block_type_;
    text_ += '{';
    depth_ += static_cast<int>(is_block);
    print_fields(message);
    depth_ -= static_cast<int>(is_block);
    is_block ? start_line() : text_.push_back(' ');
    text_ += '}';
  }

  void print_string(std::string_view bytes) {
    const unsigned last_plain = is_utf8(bytes) ? 0xff : 0x7e;
    text_ += '"';
    for (const char c : bytes) {
      const auto byte = static_cast<uint8_t>(c);
      if (byte < ' ' || byte == 0x7f || byte > last_plain) {
        const std::array<char, 4> octal{'\\', char('0' + (byte >> 6)), char('0' + (byte >> 3 & 7)),
                                        char('0' + (byte & 7))};
        text_.append(octal.data(), octal.size());
        continue;
      }
      if (c == '"' || c == '\\') text_ += '\\';
      text_ += c;
    }
    text_ += '"';
  }

  // The parser reads a double and narrows it, so the shortest digits of a float do not always come back as that
  // float: the largest becomes infinity. The digits of the double always do.
  void print_float(float value) {
    const std::string digits = fmt::format("{}", value);
    bool exact = !std::isfinite(value);
    if (!exact) {
      const double parsed = pb::io::Tokenizer::ParseFloat(digits.substr(std::signbit(value) ? 1 : 0));
      exact = parsed <= std::numeric_limits<float>::max() && static_cast<float>(parsed) == std::abs(value);
    }
    text_ += exact ? digits : fmt::format("{}", static_cast<double>(value));
  }

  const pb::Descriptor* block_type_;
  pb::TextFormat::Printer scalars_;
  std::string text_;
  int depth_ = 0;
};

}  // namespace

// A subnet is three messages down from its parent: operator, argument, net.
int deepest_message() { return 3 * (static_cast<int>(limit(Limit::kNesting)) + 2); }

int checked_size(size_t bytes) {
  if (bytes > std::numeric_limits<int>::max()) fail("protobuf cannot hold a model of {} bytes, only 2 GiB", bytes);
  return static_cast<int>(bytes);
}

bool parse_binary(std::string_view bytes, Message& message) {
  pb::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()), checked_size(bytes.size()));
  stream.SetRecursionLimit(deepest_message());
  return message.MergePartialFromCodedStream(&stream) && stream.ConsumedEntireMessage();
}

std::optional<SyntaxError> parse_text(std::string_view text, Message& message) {
  CancellableInput stream(text);
  FirstError first;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&first);
  parser.SetRecursionLimit(deepest_message());
  const bool is_parsed = parser.Parse(&stream, &message);
  stop_if_cancelled();
  if (is_parsed && !first.error) return std::nullopt;
  SyntaxError error = first.error.value_or(SyntaxError{.message = "The text cannot be parsed."});
  error.message = with_suggestion(error.message, *message.GetDescriptor()->file()->pool());
  return error;
}

std::vector<int> message_lines(std::string_view text, std::span<const std::string_view> cycle) {
  const auto is_word = [](char c) {
    return c == '_' || (c >= '0' && c <= '9') || ((c | ' ') >= 'a' && (c | ' ') <= 'z');
  };
  std::vector<int> lines;
  std::vector<std::string_view> open;  // The field of each message that has not ended yet.
  size_t on_cycle = 0;                 // How many of those follow the cycle.
  std::string_view field;
  int line = 1;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\n') {
      ++line;
    } else if (c == '#') {
      at = std::min(text.find('\n', at), text.size()) - 1;
    } else if (c == '"' || c == '\'') {
      for (++at; at < text.size() && text[at] != c; ++at) at += text[at] == '\\' ? 1 : 0;
    } else if (c == '{' || c == '<') {
      if (on_cycle == open.size() && field == cycle[on_cycle % cycle.size()]) {
        if (on_cycle++ % cycle.size() == 0) lines.push_back(line);
      }
      open.push_back(field);
    } else if ((c == '}' || c == '>') && !open.empty()) {
      field = open.back();  // A list of messages names its field only once.
      open.pop_back();
      on_cycle = std::min(on_cycle, open.size());
    } else if (is_word(c)) {
      field = {text.begin() + at, std::find_if_not(text.begin() + at, text.end(), is_word)};
      at += field.size() - 1;
    }
  }
  return lines;
}

std::string print_binary(const Message& message) {
  std::string bytes(checked_size(message.ByteSizeLong()), '\0');
  std::ignore = message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(bytes.data()));
  return bytes;
}

std::string print_text(const Message& message) { return TextPrinter(message.GetDescriptor()).print(message); }

}  // namespace backflow::proto
