#include "cli/json.h"

#include <fmt/format.h>

#include <cmath>

#include "runtime/text.h"

namespace backflow::cli {
namespace {

std::string json_number(double number) { return std::isfinite(number) ? fmt::format("{}", number) : "null"; }

// Bytes that are not UTF-8 are taken for Latin-1, so that the JSON is valid whatever a name holds.
std::string json_string(std::string_view text) {
  const unsigned last_plain = is_utf8(text) ? 0xff : 0x7e;
  std::string json = "\"";
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    if (byte < ' ' || byte > last_plain) {
      json += fmt::format("\\u{:04x}", byte);
    } else {
      json.append(c == '"' || c == '\\' ? "\\" : "") += c;
    }
  }
  return json + '"';
}

}  // namespace

JsonObject& JsonObject::add(std::string_view key, double number) { return add_member(key, json_number(number)); }

JsonObject& JsonObject::add(std::string_view key, int64_t number) { return add_member(key, std::to_string(number)); }

JsonObject& JsonObject::add(std::string_view key, std::span<const double> numbers) {
  std::string items;
  for (const double number : numbers) items.append(items.empty() ? "" : ", ") += json_number(number);
  return add_member(key, '[' + items + ']');
}

JsonObject& JsonObject::add(std::string_view key, std::string_view text) { return add_member(key, json_string(text)); }

JsonObject& JsonObject::add(std::string_view key, const JsonObject& object) { return add_member(key, object.text()); }

void JsonObject::print() const { fmt::print("{}\n", text()); }

JsonObject& JsonObject::add_member(std::string_view key, const std::string& json) {
  members_ += fmt::format("{}{}: {}", members_.empty() ? "" : ", ", json_string(key), json);
  return *this;
}

}  // namespace backflow::cli
