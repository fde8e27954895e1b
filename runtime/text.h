// Text as editors save it.
#pragma once

#include <string>
#include <string_view>

namespace backflow {

/// Drops a byte-order mark, and turns UTF-16 of either byte order into UTF-8. Other bytes come back as they are.
std::string to_utf8(std::string bytes);

/// Turns each carriage return that no line feed follows into one.
std::string with_line_feeds(std::string text);

bool is_utf8(std::string_view bytes);

/// Spells out, as \x1b, what could drive a terminal or spoil an XML file: control characters, marks that reorder text,
/// and bytes that are not UTF-8.
std::string visible(std::string_view bytes);

/// True if no byte is a control character other than white space.
bool is_text(std::string_view bytes);

}  // namespace backflow
