// Protobuf's two formats, for any schema, with bounded recursion and without protobuf's logging.
#pragma once

#include <google/protobuf/message.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace backflow::proto {

using Message = google::protobuf::Message;

struct SyntaxError {
  int line = 0;
  std::string message;
};

/// How deep the parsers follow messages.
int deepest_message();
/// Throws if protobuf cannot read a message of that size.
int checked_size(size_t bytes);

/// Both parsers follow messages a little further than the limit on nesting needs. After a failure `message` holds what
/// came before the fault, which shows whether depth was the cause.
[[nodiscard]] bool parse_binary(std::string_view bytes, Message& message);
[[nodiscard]] std::optional<SyntaxError> parse_text(std::string_view text, Message& message);

/// In valid text, the line of each message in the field `cycle[0]` of the outermost message, and of those that whole
/// turns of the cycle of fields lead to. Protobuf's own record of locations doubles the cost of parsing.
std::vector<int> message_lines(std::string_view text, std::span<const std::string_view> cycle);

std::string print_binary(const Message& message);
/// Each field of a message of the outermost type gets a line; other messages stay on their line.
std::string print_text(const Message& message);

}  // namespace backflow::proto
