#include "data/number_reader.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace backflow::data {

void NumberReader::gather_evidence() {
  const Records& records = sheet_.records;
  columns_.resize(sheet_.names.size());
  std::vector<bool> has_text(columns_.size());
  for (const int64_t row : sheet_.body) {
    for (size_t column = 0; column < std::min(records.width(row), columns_.size()); ++column) {
      const std::string_view cell = records.cell(row, column);
      const std::optional<Number> number = parse_number(cell);
      if (!number && !cell.empty()) has_text[column] = true;
      if (!number || number->is_ambiguous() || number->decimal_mark == 0) continue;
      const bool is_comma = number->decimal_mark == ',';
      if (cell.find(number->decimal_mark) != std::string_view::npos) columns_[column].decimals[is_comma] = true;
      if (cell.find(is_comma ? '.' : ',') != std::string_view::npos) columns_[column].thousands[!is_comma] = true;
    }
  }
  for (size_t column = 0; column < columns_.size(); ++column) {
    if (has_text[column]) continue;
    for (const int mark : {0, 1}) whole_.decimals[mark] |= columns_[column].decimals[mark];
  }
}

double NumberReader::settle(const Number& number, size_t row, size_t column) {
  if (columns_.empty()) gather_evidence();
  const bool mark = number.decimal_mark == ',';
  const Evidence& own = columns_[column];
  if (own.decimals[mark] != own.thousands[mark]) return own.decimals[mark] ? number.value : *number.as_thousands;
  // Where cells are divided by semicolons, points often divide thousands.
  const bool is_usual = number.decimal_mark == '.' && sheet_.records.delimiter != ';';
  if (!own.thousands[mark] && !whole_.decimals[!mark] && (whole_.decimals[mark] || is_usual)) return number.value;
  sheet_.fail_at(row, column,
                 fmt::format("is ambiguous: it may be {} or {}. Save the column without thousands separators or, if "
                             "these are decimals, with more or fewer than three.",
                             number.value, *number.as_thousands));
}

std::optional<double> NumberReader::number_or_gap(size_t row, size_t column) {
  const std::string_view cell = sheet_.records.cell(row, column);
  if (const std::optional<Number> number = parse_number(cell)) {
    return number->is_ambiguous() ? settle(*number, row, column) : number->value;
  }
  if (const std::optional<double> truth = parse_truth(cell)) return truth;
  if (cell.empty() || marks_missing(cell)) return std::nullopt;
  const auto is_number = [&](int64_t other) { return parse_number(sheet_.records.cell(other, column)).has_value(); };
  sheet_.fail_at(
      row, column,
      std::ranges::none_of(sheet_.body, is_number)
          ? "is not a number. Leave a column of text out with -NAME, or read it with NAME@onehot or NAME@class."
          : "is not a number");
}

double NumberReader::number(size_t row, size_t column) {
  if (const std::optional<double> value = number_or_gap(row, column)) return *value;
  sheet_.fail_at(
      row, column,
      fmt::format("{}. Fill it in, remove the row or, for a feature of floats, train with --missing mean.",
                  sheet_.records.cell(row, column).empty() ? "is empty, but a number is needed" : "is not a number"));
}

NumberReader::WholeNumber NumberReader::whole_number(size_t row, size_t column) {
  constexpr std::string_view kFraction = "is not a whole number, but an integer is needed";
  const double value = number(row, column);
  if (value != std::trunc(value)) sheet_.fail_at(row, column, kFraction);
  // A double is good for 15 digits.
  if (std::abs(value) < 1e14) return {value < 0, static_cast<uint64_t>(std::abs(value))};

  const std::string_view cell = sheet_.records.cell(row, column);
  if (cell.find_first_of("eE") != std::string_view::npos) {
    sheet_.fail_at(row, column, "has an exponent, so it may have lost digits. Save the column with all of them.");
  }
  const size_t mark = std::min(cell.find(parse_number(cell)->decimal_mark), cell.size());
  if (cell.find_first_of("123456789", mark) != std::string_view::npos) sheet_.fail_at(row, column, kFraction);
  std::string digits(cell.substr(0, mark));
  std::erase_if(digits, [](char c) { return c < '0' || c > '9'; });
  uint64_t magnitude = 0;
  const bool fits = std::from_chars(digits.data(), digits.data() + digits.size(), magnitude).ec == std::errc();
  return {value < 0, fits ? std::optional(magnitude) : std::nullopt};
}

}  // namespace backflow::data
