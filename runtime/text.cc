#include "runtime/text.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace backflow {
namespace {

bool is_text_byte(char c) { return static_cast<uint8_t>(c) >= ' ' || (c >= '\t' && c <= '\r'); }

void append_utf8(std::string& text, uint32_t code) {
  if (code < 0x80) return text.push_back(static_cast<char>(code));
  const int continuations = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text.push_back(static_cast<char>((0xff80U >> continuations) | (code >> (6 * continuations))));
  for (int i = continuations - 1; i >= 0; --i) text.push_back(static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f)));
}

std::string from_utf16(std::string_view bytes, std::endian order) {
  const size_t high = order == std::endian::big ? 0 : 1;
  const auto unit = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(bytes[at + high]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high]);
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800 && at + 3 < bytes.size() && (unit(at + 2) & 0xfc00) == 0xdc00) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string to_utf8(std::string bytes) {
  const std::string_view view = bytes;
  if (view.starts_with("\xef\xbb\xbf")) return bytes.substr(3);
  if (view.starts_with("\xff\xfe")) return from_utf16(view.substr(2), std::endian::little);
  if (view.starts_with("\xfe\xff")) return from_utf16(view.substr(2), std::endian::big);
  // Without a mark, UTF-16 shows by the zero halves of its first two characters.
  const auto is_ascii_at = [&](size_t at) {
    return is_text_byte(view[at]) && is_text_byte(view[at + 2]) && view[1 - at] == 0 && view[3 - at] == 0;
  };
  if (view.size() >= 4 && is_ascii_at(0)) return from_utf16(view, std::endian::little);
  if (view.size() >= 4 && is_ascii_at(1)) return from_utf16(view, std::endian::big);
  return bytes;
}

std::string with_line_feeds(std::string text) {
  for (size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

bool is_utf8(std::string_view bytes) {
  int continuations = 0;
  for (const char c : bytes) {
    const int ones = std::countl_one(static_cast<uint8_t>(c));
    if ((ones == 1) != (continuations > 0) || ones > 4) return false;
    continuations = ones > 1 ? ones - 1 : continuations - ones;
  }
  return continuations == 0;
}

bool is_text(std::string_view bytes) { return std::all_of(bytes.begin(), bytes.end(), is_text_byte); }

}  // namespace backflow
