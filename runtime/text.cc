#include "runtime/text.h"

#include <fmt/format.h>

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

struct Character {
  uint32_t code = 0;
  size_t size = 0;  // 0 if the bytes are not UTF-8
};

inline Character first_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {lead, 1};
  const size_t size = std::countl_one(lead);
  if (size < 2 || size > 4 || size > bytes.size()) return {};
  uint32_t code = lead & (0x7fU >> size);
  for (const char c : bytes.substr(1, size - 1)) {
    if ((c & 0xc0) != 0x80) return {};
    code = code << 6 | (c & 0x3f);
  }
  constexpr uint32_t kLeast[] = {0x80, 0x800, 0x10000};  // A shorter form would do for less.
  const bool is_valid = code >= kLeast[size - 2] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
  return is_valid ? Character{code, size} : Character();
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
  while (!bytes.empty()) {
    const size_t size = first_character(bytes).size;
    if (size == 0) return false;
    bytes.remove_prefix(size);
  }
  return true;
}

std::string visible(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [code, size] = first_character(bytes);
    const bool is_control = code < ' ' || (code >= 0x7f && code < 0xa0) || code == 0xfffe || code == 0xffff;
    const bool reorders = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    const bool is_plain = size > 0 && !is_control && !reorders;
    text += is_plain ? bytes.substr(0, size) : fmt::format("\\x{:02x}", static_cast<uint8_t>(bytes[0]));
    bytes.remove_prefix(is_plain ? size : 1);
  }
  return text;
}

bool is_text(std::string_view bytes) { return std::all_of(bytes.begin(), bytes.end(), is_text_byte); }

}  // namespace backflow
