// Numbers as they are written in any country, whatever the locale.
#pragma once

#include <optional>
#include <string_view>

namespace backflow::data {

struct Number {
  bool is_ambiguous() const { return as_thousands.has_value(); }

  double value = 0;
  char decimal_mark = 0;               ///< '.' or ',' if the text shows which its writer uses.
  bool is_grouped = false;             ///< It has thousands separators, whatever the decimal mark is.
  std::optional<double> as_thousands;  ///< For 1,234 and 1.234, whose `value` takes the mark for a decimal one.
};

/// Nothing unless all of the text is a finite number.
std::optional<Number> parse_number(std::string_view text);

/// 1 or 0 for True or False, in any letter case.
std::optional<double> parse_truth(std::string_view text);

/// Whether it is a word that some program writes for a missing number, such as NA.
bool marks_missing(std::string_view text);

/// Without white space at its ends, no-break spaces included.
std::string_view trimmed(std::string_view text);

}  // namespace backflow::data
