// Text as editors save it. iconv decodes it, and utf8proc knows its characters.
#pragma once

#include <string>
#include <string_view>

namespace backflow {

/// As UTF-8, without a byte-order mark. `encoding` is a name of iconv's. Throws at bytes that do not fit it.
std::string decode_text(std::string_view bytes, const std::string& encoding);

/// Drops a byte-order mark, and turns UTF-16 of either byte order into UTF-8. Other bytes come back as they are.
std::string to_utf8(std::string bytes);

/// As Windows reads it, so that no byte is refused.
std::string from_windows_1252(std::string_view bytes);

/// Turns each carriage return that no line feed follows into one.
std::string with_line_feeds(std::string text);

/// Joins letters with their accents, which macOS may store apart, so that equal names have equal bytes. Unlike NFC it
/// replaces no single character: NFC would turn a Greek question mark into a semicolon.
std::string with_joined_accents(std::string_view text);

/// The same for all texts that differ only in letter case, or in how their accents are stored.
std::string case_folded(std::string_view text);

bool is_utf8(std::string_view bytes);

/// Spells out, as \x1b, what could drive a terminal or spoil an XML file: control characters, marks that reorder text,
/// and bytes that are not UTF-8.
std::string visible(std::string_view bytes);

/// True if no byte is a control character other than white space.
bool is_text(std::string_view bytes);

}  // namespace backflow
