#include "data/sheet.h"

#include <algorithm>

#include "runtime/text.h"

namespace backflow {
namespace data {
namespace {

ColumnNames header_of(const Records& records) {
  std::vector<std::string> names(records.width(records.header));
  for (size_t column = 0; column < names.size(); ++column) names[column] = records.cell(records.header, column);
  return {std::move(names), records.rows[records.header].number};
}

std::string quote_cell(std::string_view cell) {
  size_t shown = std::min<size_t>(cell.size(), 60);
  while (shown < cell.size() && (cell[shown] & 0xc0) == 0x80) ++shown;
  return quote(cell.substr(0, shown)) + (shown < cell.size() ? "..." : "");
}

// Such a row would pass for one more example.
void refuse_totals(const Records& records, std::span<const int64_t> body) {
  constexpr std::string_view kWords[] = {"total",   "totals", "grand total", "sum",
                                         "average", "summe",  "gesamt",      "totale"};
  const size_t last = body.back();
  size_t column = 0;
  while (column < records.width(last) && records.cell(last, column).empty()) ++column;
  const std::string_view cell = records.cell(last, column);
  const std::string word = case_folded(cell.substr(0, cell.find(':')));
  const auto is_same = [&](int64_t row) { return records.cell(row, column) == cell; };
  if (body.size() > 2 && std::ranges::find(kWords, word) != std::end(kWords) &&
      std::ranges::count_if(body, is_same) == 1) {
    fail("row {} starts with {}, so it seems to sum up the others. Remove it or, if it is an example, move it up.",
         records.rows[last].number, quote_cell(cell));
  }
}

}  // namespace

Sheet::Sheet(std::string file, Records cells)
    : path(std::move(file)), records(std::move(cells)), names(header_of(records)) {
  body.reserve(records.size());
  for (size_t row = records.header + 1; row < records.size(); ++row) {
    // Files that were joined repeat their header.
    bool is_header = names.size() > 1;
    for (size_t column = 0; is_header && column < names.size(); ++column) {
      is_header = records.cell(row, column) == names[column];
    }
    if (!is_header) body.push_back(static_cast<int64_t>(row));
  }
}

Table Sheet::read(const std::string& path, std::string bytes, const std::string& encoding) {
  Table table;
  table.sheet_ = std::make_shared<const Sheet>(path, read_csv(std::move(bytes), encoding));
  table.rows_ = table.sheet_->body;
  if (table.rows_.empty()) fail("the table has no rows under its header");
  refuse_totals(table.sheet_->records, table.rows_);
  return table;
}

Selection Sheet::select(std::string_view list) const {
  return in_file(path, [&] { return names.select(list); });
}

size_t Sheet::find(std::string_view name) const {
  return in_file(path, [&] { return names.find(name); });
}

void Sheet::fail_at(size_t row, size_t column, std::string_view fault) const {
  const std::string_view cell = records.cell(row, column);
  fail("{}: row {}, column {}: {} {}", path, records.rows[row].number, quote(names[column]),
       cell.empty() ? "the cell" : quote_cell(cell), fault);
}

}  // namespace data

std::vector<std::string> Table::columns(std::string_view list) const {
  if (sheet_ == nullptr) return {};
  const std::vector<size_t> selected = sheet_->select(list).columns;
  std::vector<std::string> names;
  names.reserve(selected.size());
  for (const size_t column : selected) names.push_back(sheet_->names[column]);
  return names;
}

std::vector<std::string> Table::text(std::string_view column) const {
  const size_t found = data::Sheet::of(*this).find(column);
  std::vector<std::string> cells;
  cells.reserve(rows_.size());
  for (const int64_t row : rows_) cells.emplace_back(sheet_->records.cell(row, found));
  return cells;
}

Table Table::take(std::span<const int64_t> rows) const {
  Table part;
  part.sheet_ = sheet_;
  part.rows_.reserve(rows.size());
  for (const int64_t row : rows) {
    if (row < 0 || row >= std::ssize(rows_)) fail("a table of {} rows has no row {}", rows_.size(), row);
    part.rows_.push_back(rows_[row]);
  }
  return part;
}

}  // namespace backflow
