// Finding a table's columns by name, and by lists with ranges, globs and exclusions.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace backflow::data {

/// Whether it is a name such as "Unnamed: 0", which pandas makes up for a column without one: usually an old index.
bool is_made_up(std::string_view name);

struct Selection {
  std::vector<size_t> columns;
  std::vector<bool> is_one_hot;  ///< By a column's place in the table.
};

/// Errors do not name the file: the caller adds that.
class ColumnNames {
 public:
  ColumnNames(std::vector<std::string> names, int64_t header_row);

  size_t size() const { return names_.size(); }
  const std::string& operator[](size_t column) const { return names_[column]; }

  /// The exact name or, failing that, the same in another letter case or spacing. Throws unless there is just one.
  size_t find(std::string_view name) const;
  Selection select(std::string_view list) const;

 private:
  const std::vector<size_t>* matches(std::string_view name) const;
  std::vector<size_t> range(std::string_view from, std::string_view to, std::string_view item) const;
  std::vector<size_t> expand(std::string_view item) const;

  std::vector<std::string> names_;
  int64_t header_row_;
  std::unordered_map<std::string, std::vector<size_t>> exact_;
  std::unordered_map<std::string, std::vector<size_t>> folded_;
};

}  // namespace backflow::data
