// Protobuf's two formats, for any schema, with bounded recursion and without protobuf's logging.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <optional>
#include <string>
#include <string_view>

namespace backflow::proto {

using Message = google::protobuf::Message;
/// Where each field of a message stands in its text.
using Locations = google::protobuf::TextFormat::ParseInfoTree;

struct SyntaxError {
  int line = 0;
  std::string message;
};

/// Both parsers follow messages a little further than kMaxNesting subnets need. After a failure `message` holds what
/// came before the fault, which shows whether depth was the cause.
[[nodiscard]] bool parse_binary(std::string_view bytes, Message& message);
[[nodiscard]] std::optional<SyntaxError> parse_text(std::string_view text, Message& message, Locations& locations);

std::string print_binary(const Message& message);
/// Each field of a message of the outermost type gets a line; other messages stay on their line.
std::string print_text(const Message& message);

}  // namespace backflow::proto
