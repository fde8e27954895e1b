// What stands behind a Table.
#pragma once

#include <backflow/table.h>

#include <optional>
#include <variant>

#include "data/column_names.h"
#include "data/csv.h"
#include "runtime/fail.h"

namespace backflow::data {

class Sheet {
 public:
  static Table read(const std::string& path, std::string bytes, const std::string& encoding);
  static const Sheet& of(const Table& table) {
    if (table.sheet_ == nullptr) fail("the table has no columns");
    return *table.sheet_;
  }
  /// The table's rows, as places in `records`.
  static std::span<const int64_t> rows_of(const Table& table) { return table.rows_; }

  Sheet(std::string file, Records cells);

  Selection select(std::string_view list) const;
  size_t find(std::string_view name) const;
  [[noreturn]] void fail_at(size_t row, size_t column, std::string_view fault) const;

  const std::string path;
  const Records records;
  const ColumnNames names;
  std::vector<int64_t> body;  ///< The rows that hold data.
};

/// Reads the file once, so that it may be a pipe. `encoding` is as for load_table().
std::variant<Tensor, Table> load_array_or_table(const std::string& path, const std::string& encoding = {});

/// What precedes "@class", if the list ends so.
std::optional<std::string_view> class_column(std::string_view list);

/// Makes gaps stand for the means of these rows, and leaves the rest of the encoding as it is.
void fit_fill(const Table& table, Encoding& encoding);

}  // namespace backflow::data
