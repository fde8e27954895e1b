// Splitting delimited text into cells. Errors do not name the file: the caller adds that.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace backflow::data {

/// The rows of a file that are not empty, with their cells unquoted and trimmed.
struct Records {
  struct Row {
    size_t first_cell;
    int64_t number;  ///< As a spreadsheet shows it: from 1, with titles and empty rows counted.
  };

  size_t size() const { return rows.size(); }
  size_t width(size_t row) const {
    return (row + 1 < rows.size() ? rows[row + 1].first_cell : cell_bounds.size() - 1) - rows[row].first_cell;
  }
  /// Empty beyond the end of the row.
  std::string_view cell(size_t row, size_t column) const {
    if (column >= width(row)) return {};
    const size_t* bounds = &cell_bounds[rows[row].first_cell + column];
    return {text.data() + bounds[0], bounds[1] - bounds[0]};
  }

  std::string text;
  std::vector<size_t> cell_bounds{0};
  std::vector<Row> rows;
  char delimiter = '\0';  ///< None if there is one column.
  size_t header = 0;      ///< The rows before it are titles.
};

/// Works out the text's delimiter and its header, and its encoding if that is empty.
Records read_csv(std::string bytes, const std::string& encoding);

}  // namespace backflow::data
