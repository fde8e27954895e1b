#include "runtime/text.h"

#include <fmt/format.h>
#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#include "runtime/fail.h"

namespace backflow {
namespace {

constexpr std::string_view kByteOrderMark = "\ufeff";

bool is_ascii_byte(char c) { return static_cast<uint8_t>(c) < 0x80; }
bool is_text_byte(char c) { return static_cast<uint8_t>(c) >= ' ' || (c >= '\t' && c <= '\r'); }

const uint8_t* unsigned_bytes(std::string_view text) { return reinterpret_cast<const uint8_t*>(text.data()); }

class Decoder {
 public:
  explicit Decoder(const std::string& encoding) : state_(iconv_open("UTF-8", encoding.c_str())) {
    if (reinterpret_cast<intptr_t>(state_) == -1) {
      fail("there is no text encoding {}. `iconv -l` lists the names.", quote(encoding));
    }
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { iconv_close(state_); }

  /// Appends to `text` until the bytes end or do not fit. Returns those that are left.
  std::string_view append(std::string_view bytes, std::string& text) {
    char* next = const_cast<char*>(bytes.data());
    size_t left = bytes.size();
    convert(&next, &left, text);
    convert(nullptr, nullptr, text);  // Some encodings hold a letter back, in case an accent follows.
    return {next, left};
  }

 private:
  void convert(char** next, size_t* left, std::string& text) {
    for (bool is_full = true; is_full;) {
      char* end = block_.data();
      size_t room = block_.size();
      is_full = iconv(state_, next, left, &end, &room) == static_cast<size_t>(-1) && errno == E2BIG;
      text.append(block_.data(), end);
    }
  }

  iconv_t state_;
  std::vector<char> block_ = std::vector<char>(size_t{1} << 16);
};

// Half of a surrogate pair, as a text that was cut short has, becomes the replacement character.
std::string from_utf16(std::string_view bytes, const std::string& encoding) {
  Decoder decoder(encoding);
  std::string text;
  for (; (bytes = decoder.append(bytes, text)).size() >= 2; bytes.remove_prefix(2)) text += "\ufffd";
  return text;
}

struct Character {
  int32_t code = 0;
  size_t size = 0;  // 0 if the bytes are not UTF-8
};

Character first_character(std::string_view bytes) {
  int32_t code = 0;
  const auto size = utf8proc_iterate(unsigned_bytes(bytes), std::ssize(bytes), &code);
  return size > 0 ? Character{code, static_cast<size_t>(size)} : Character();
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& encoding) {
  std::string text;
  if (const std::string_view rest = Decoder(encoding).append(bytes, text); !rest.empty()) {
    fail("line {} is not {}: it has the byte 0x{:02x}. Name the encoding that the file was saved in.",
         std::ranges::count(with_line_feeds(text), '\n') + 1, visible(encoding), static_cast<uint8_t>(rest[0]));
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

std::string to_utf8(std::string bytes) {
  const std::string_view view = bytes;
  if (view.starts_with(kByteOrderMark)) return bytes.substr(kByteOrderMark.size());
  if (view.starts_with("\xff\xfe")) return from_utf16(view.substr(2), "UTF-16LE");
  if (view.starts_with("\xfe\xff")) return from_utf16(view.substr(2), "UTF-16BE");
  // Without a mark, UTF-16 shows by the zero halves of its first two characters.
  const auto is_ascii_at = [&](size_t at) {
    return is_text_byte(view[at]) && is_text_byte(view[at + 2]) && view[1 - at] == 0 && view[3 - at] == 0;
  };
  if (view.size() >= 4 && is_ascii_at(0)) return from_utf16(view, "UTF-16LE");
  if (view.size() >= 4 && is_ascii_at(1)) return from_utf16(view, "UTF-16BE");
  return bytes;
}

std::string from_windows_1252(std::string_view bytes) {
  Decoder decoder("WINDOWS-1252");
  Decoder latin_1("ISO-8859-1");  // For the five bytes that have no character, and that iconv refuses.
  std::string text;
  for (; !(bytes = decoder.append(bytes, text)).empty(); bytes.remove_prefix(1))
    latin_1.append(bytes.substr(0, 1), text);
  return text;
}

std::string with_line_feeds(std::string text) {
  for (size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

std::string with_joined_accents(std::string_view text) {
  std::string joined;
  joined.reserve(text.size());
  std::vector<int32_t> codes;
  while (!text.empty()) {
    // utf8proc is slow for a whole table, so it gets each run beyond ASCII, with the letter before it.
    const auto* first = std::find_if_not(text.begin(), text.end(), is_ascii_byte);
    const std::string_view run(first - (first == text.begin() ? 0 : 1), std::find_if(first, text.end(), is_ascii_byte));
    joined.append(text.begin(), run.begin());
    text = {run.end(), text.end()};
    codes.resize(run.size() + 1);
    // Without the options to compose or decompose, this only decodes.
    auto size =
        utf8proc_decompose(unsigned_bytes(run), std::ssize(run), codes.data(), std::ssize(run), UTF8PROC_STABLE);
    if (size > 0) size = utf8proc_reencode(codes.data(), size, utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
    joined += size > 0 ? std::string_view(reinterpret_cast<const char*>(codes.data()), size) : run;
  }
  return joined;
}

std::string case_folded(std::string_view text) {
  uint8_t* folded = nullptr;
  const auto size = utf8proc_map(unsigned_bytes(text), std::ssize(text), &folded,
                                 utf8proc_option_t(UTF8PROC_CASEFOLD | UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  const std::unique_ptr<void, void (*)(void*)> owner(folded, std::free);
  return size < 0 ? std::string(text) : std::string(folded, folded + size);
}

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t size = is_ascii_byte(bytes[0]) ? 1 : first_character(bytes).size;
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
