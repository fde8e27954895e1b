#include "data/sheet.h"

#include <cmath>

#include "data/numbers.h"

namespace backflow {
namespace data {
namespace {

ColumnNames header_of(const Records& records) {
  std::vector<std::string> names(records.width(records.header));
  for (size_t column = 0; column < names.size(); ++column) names[column] = records.cell(records.header, column);
  return {std::move(names), records.rows[records.header].number};
}

template <class Action>
auto in_table(const std::string& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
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
  std::string word(cell.substr(0, cell.find(':')));
  for (char& c : word) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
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

Table Sheet::read(const std::string& path, std::string bytes) {
  Table table;
  table.sheet_ = std::make_shared<const Sheet>(path, read_csv(std::move(bytes)));
  table.rows_ = table.sheet_->body;
  if (table.rows_.empty()) fail("the table has no rows under its header");
  refuse_totals(table.sheet_->records, table.rows_);
  return table;
}

std::vector<size_t> Sheet::select(std::string_view list) const {
  return in_table(path, [&] { return names.select(list); });
}

size_t Sheet::find(std::string_view name) const {
  return in_table(path, [&] { return names.find(name); });
}

void Sheet::fail_at(size_t row, size_t column, std::string_view fault) const {
  const std::string_view cell = records.cell(row, column);
  fail("{}: row {}, column {}: {} {}", path, records.rows[row].number, quote(names[column]),
       cell.empty() ? "the cell" : quote_cell(cell), fault);
}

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

double NumberReader::operator()(size_t row, size_t column) {
  const std::string_view cell = sheet_.records.cell(row, column);
  if (cell.empty()) sheet_.fail_at(row, column, "is empty, but a number is needed. Fill it in, or remove the row.");
  const std::optional<Number> number = parse_number(cell);
  if (!number) {
    const auto is_number = [&](int64_t other) { return parse_number(sheet_.records.cell(other, column)).has_value(); };
    sheet_.fail_at(row, column,
                   std::ranges::none_of(sheet_.body, is_number)
                       ? "is not a number. Leave a column of text out with -NAME, or read it with NAME@class."
                       : "is not a number");
  }
  if (!number->as_thousands) return number->value;

  if (columns_.empty()) gather_evidence();
  const bool mark = number->decimal_mark == ',';
  const Evidence& own = columns_[column];
  if (own.decimals[mark] != own.thousands[mark]) return own.decimals[mark] ? number->value : *number->as_thousands;
  // Where cells are divided by semicolons, points often divide thousands.
  const bool is_usual = number->decimal_mark == '.' && sheet_.records.delimiter != ';';
  if (!own.thousands[mark] && !whole_.decimals[!mark] && (whole_.decimals[mark] || is_usual)) return number->value;
  sheet_.fail_at(row, column,
                 fmt::format("is ambiguous: it may be {} or {}. Save the column without thousands separators or, if "
                             "these are decimals, with more or fewer than three.",
                             number->value, *number->as_thousands));
}

}  // namespace data

std::vector<std::string> Table::columns(std::string_view list) const {
  if (sheet_ == nullptr) return {};
  const std::vector<size_t> selected = sheet_->select(list);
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
