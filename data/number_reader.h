// The cells of a sheet as numbers.
#pragma once

#include <array>
#include <limits>
#include <optional>

#include "data/numbers.h"
#include "data/sheet.h"

namespace backflow::data {

/// True and False are 1 and 0. Whether 1,234 has decimals is told by the other cells, or is an error.
class NumberReader {
 public:
  explicit NumberReader(const Sheet& sheet) : sheet_(sheet) {}

  /// Nothing for a gap.
  std::optional<double> number_or_gap(size_t row, size_t column);
  double number(size_t row, size_t column);

  /// With every digit, which a double would not keep. Throws unless T holds it.
  template <std::integral T>
  T integer(size_t row, size_t column) {
    const auto [is_negative, magnitude] = whole_number(row, column);
    constexpr uint64_t kMost = std::numeric_limits<T>::max();
    const uint64_t most = !is_negative ? kMost : std::is_signed_v<T> ? kMost + 1 : 0;
    if (!magnitude || *magnitude > most) {
      sheet_.fail_at(row, column, fmt::format("does not fit in {}", to_string(dtype_of<T>())));
    }
    return static_cast<T>(is_negative ? 0 - *magnitude : *magnitude);
  }

 private:
  // By decimal mark: point, then comma.
  struct Evidence {
    std::array<bool, 2> decimals{};
    std::array<bool, 2> thousands{};
  };
  struct WholeNumber {
    bool is_negative;
    std::optional<uint64_t> magnitude;  // Nothing if it is too large.
  };

  void gather_evidence();
  double settle(const Number& number, size_t row, size_t column);
  WholeNumber whole_number(size_t row, size_t column);

  const Sheet& sheet_;
  std::vector<Evidence> columns_;
  Evidence whole_;
};

}  // namespace backflow::data
