#include "data/numbers.h"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <string>

namespace backflow::data {
namespace {

constexpr std::string_view kDigits = "0123456789";
// No-break, narrow no-break, thin, zero-width and ideographic spaces, and a stray byte-order mark.
constexpr std::string_view kWideSpaces[] = {"\u00a0", "\u202f", "\u2009", "\u200b", "\u3000", "\ufeff"};

bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

bool is_word(std::string_view text, const char* word) {
  return text.size() == std::strlen(word) && strncasecmp(text.data(), word, text.size()) == 0;
}

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value)) return std::nullopt;
  return value;
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
  const bool has_it = text.starts_with(prefix);
  if (has_it) text.remove_prefix(prefix.size());
  return has_it;
}

// Reads unsigned text by one convention. Thousands must be in threes or, as in India, in twos before the last three.
std::optional<Number> with_decimal_mark(std::string_view text, char mark) {
  const std::string_view other_mark = mark == '.' ? "," : ".";
  const std::string_view separators[] = {other_mark, " ", "'", "\u2019", "\u00a0", "\u202f", "\u2009"};
  std::string plain;
  const auto take_digits = [&] {
    const size_t count = std::min(text.find_first_not_of(kDigits), text.size());
    plain += text.substr(0, count);
    text.remove_prefix(count);
    return count;
  };
  Number number;
  const size_t leading = take_digits();
  const auto* separator = std::ranges::find_if(separators, [&](std::string_view one) { return text.starts_with(one); });
  if (separator != std::end(separators)) {
    if (leading == 0 || leading > 3 || plain[0] == '0') return std::nullopt;
    size_t group = 0;
    while (take_prefix(text, *separator)) {
      group = take_digits();
      if (group != 3 && (group != 2 || *separator != "," || leading > 2)) return std::nullopt;
    }
    if (group != 3) return std::nullopt;
    number.is_grouped = true;
    if (*separator == other_mark) number.decimal_mark = mark;
  }
  if (text.starts_with(mark)) {
    number.decimal_mark = mark;
    plain += '.';
    text.remove_prefix(1);
    take_digits();
  }
  if (!text.empty() && (number.is_grouped || (text[0] != 'e' && text[0] != 'E'))) return std::nullopt;
  const std::optional<double> value = plain_number(plain.append(text));
  if (!value) return std::nullopt;
  number.value = *value;
  return number;
}

std::optional<Number> unsigned_number(std::string_view text) {
  if (text.empty() || text[0] == '-') return std::nullopt;
  // Most cells are plain. Three digits after a point may be thousands.
  const size_t point = text.find('.');
  if (point == std::string_view::npos || point + 4 != text.size() || text[0] == '0') {
    if (const std::optional<double> value = plain_number(text)) {
      return Number{.value = *value, .decimal_mark = point == std::string_view::npos ? '\0' : '.'};
    }
  }
  std::optional<Number> by_point = with_decimal_mark(text, '.');
  std::optional<Number> by_comma = with_decimal_mark(text, ',');
  if (!by_point || !by_comma) return by_point ? by_point : by_comma;
  if (by_point->value == by_comma->value) return by_point;
  if (by_point->is_grouped) std::swap(by_point, by_comma);
  by_point->as_thousands = by_comma->value;
  return by_point;
}

}  // namespace

std::optional<Number> parse_number(std::string_view text) {
  const bool is_negative = take_prefix(text, "-") || take_prefix(text, "\u2212");
  if (!is_negative) take_prefix(text, "+");
  std::optional<Number> number = unsigned_number(text);
  if (number && is_negative) {
    number->value = -number->value;
    if (number->as_thousands) number->as_thousands = -*number->as_thousands;
  }
  return number;
}

std::optional<double> parse_truth(std::string_view text) {
  if (is_word(text, "true")) return 1;
  return is_word(text, "false") ? std::optional(0.0) : std::nullopt;
}

bool marks_missing(std::string_view text) {
  constexpr std::string_view kWords[] = {"NA",   "na",   "N/A",  "n/a",  "#N/A", "<NA>", "NaN", "nan", "NAN",
                                         "-nan", "NULL", "null", "None", "\\N",  "?",    "-",   "."};
  return std::ranges::find(kWords, text) != std::end(kWords);
}

std::string_view trimmed(std::string_view text) {
  for (size_t before = std::string_view::npos; text.size() != before;) {
    before = text.size();
    while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
    while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
    if (text.empty() || ((text.front() | text.back()) & 0x80) == 0) break;
    for (const std::string_view space : kWideSpaces) {
      take_prefix(text, space);
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

}  // namespace backflow::data
