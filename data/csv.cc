#include "data/csv.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "data/numbers.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/text.h"

namespace backflow::data {
namespace {

using namespace std::string_view_literals;

// How many rows decide the delimiter and the header.
constexpr size_t kSampleRows = 200;

std::string decoded(std::string bytes, const std::string& encoding) {
  if (encoding.empty() && (bytes.starts_with("\xff\xfe\0\0"sv) || bytes.starts_with("\0\0\xfe\xff"sv))) {
    fail("the text is UTF-32. Save it as UTF-8, or name that encoding.");
  }
  std::string text = encoding.empty() ? to_utf8(std::move(bytes)) : decode_text(bytes, encoding);
  if (text.ends_with('\x1a')) text.pop_back();  // DOS marked the end so.
  if (const size_t zero = text.find('\0'); zero != std::string::npos) {
    fail("a table or one array is needed, but the file is neither: line {} holds a zero byte, which is no text",
         std::count(text.data(), text.data() + zero, '\n') + 1);
  }
  return is_utf8(text) ? with_joined_accents(text) : from_windows_1252(text);
}

class Splitter {
 public:
  Splitter(std::string_view text, char delimiter) : rest_(text), delimiter_(delimiter) {}

  /// Reads until `records` has that many rows, or the text ends.
  void read(Records& records, size_t most) {
    records.delimiter = delimiter_;
    while (!rest_.empty() && records.size() < most) {
      stop_if_cancelled();
      ++row_;
      const size_t first_cell = records.cell_bounds.size() - 1;
      const bool is_one_empty_cell = rest_.starts_with("\"\"");
      do {
        records.text += trimmed(next_cell());
        records.cell_bounds.push_back(records.text.size());
      } while (skip(delimiter_));
      skip('\r');
      skip('\n');
      if (records.text.size() > records.cell_bounds[first_cell] || (is_one_empty_cell && delimiter_ == '\0')) {
        records.rows.push_back({first_cell, row_});
      } else {
        records.cell_bounds.resize(first_cell + 1);
      }
    }
  }

 private:
  bool ends_cell(char c) const { return c == delimiter_ || c == '\n' || c == '\r'; }

  bool skip(char c) {
    const bool is_next = rest_.starts_with(c);
    if (is_next) rest_.remove_prefix(1);
    return is_next;
  }

  std::string_view next_cell() {
    while (skip(' ')) {
    }
    if (rest_.starts_with('"') && unquote()) return unquoted_;
    size_t end = 0;
    while (end < rest_.size() && !ends_cell(rest_[end])) ++end;
    return std::exchange(rest_, rest_.substr(end)).substr(0, end);
  }

  // False for a cell that merely starts with a quotation.
  bool unquote() {
    unquoted_.clear();
    size_t at = 1;
    while (true) {
      const size_t mark = rest_.find('"', at);
      if (mark == std::string_view::npos) fail("row {}: a quote is opened and never closed", row_);
      unquoted_ += rest_.substr(at, mark - at);
      at = mark + 1;
      if (at == rest_.size() || rest_[at] != '"') break;
      unquoted_ += rest_[at++];
    }
    at = std::min(rest_.find_first_not_of(' ', at), rest_.size());
    if (at == rest_.size() || ends_cell(rest_[at])) {
      rest_.remove_prefix(at);
      return true;
    }
    if (std::ranges::any_of(unquoted_, [&](char c) { return ends_cell(c); })) {
      fail("row {}: text follows the quote that closes a cell. Inside quotes, write a quote twice.", row_);
    }
    return false;
  }

  std::string_view rest_;
  char delimiter_;
  int64_t row_ = 0;
  std::string unquoted_;
};

// The value that most of the first rows have, and how many do. The larger wins a tie.
template <class Measure>
std::pair<size_t, size_t> commonest(const Records& records, const Measure& measure) {
  std::map<size_t, size_t> counts;
  for (size_t row = 0; row < std::min(records.size(), kSampleRows); ++row) ++counts[measure(row)];
  std::pair<size_t, size_t> best;
  for (const auto& entry : counts) {
    if (entry.second >= best.second) best = entry;
  }
  return best;
}

struct RowFacts {
  size_t filled = 0;
  size_t numbers = 0;
  bool has_value_word = false;  // Such as NA or True, which stand where numbers do.
};

RowFacts facts_of(const Records& records, size_t row) {
  RowFacts facts;
  for (size_t column = 0; column < records.width(row); ++column) {
    const std::string_view cell = records.cell(row, column);
    facts.filled += cell.empty() ? 0 : 1;
    facts.numbers += parse_number(cell) ? 1 : 0;
    facts.has_value_word |= marks_missing(cell) || parse_truth(cell).has_value();
  }
  return facts;
}

// Whether the row is empty in a column that `header` names and that has numbers further down.
bool has_gap(const Records& records, size_t row, size_t header) {
  for (size_t column = 0; column < records.width(header); ++column) {
    if (!records.cell(row, column).empty() || records.cell(header, column).empty()) continue;
    for (size_t later = row + 1; later < std::min(records.size(), kSampleRows); ++later) {
      if (parse_number(records.cell(later, column))) return true;
    }
  }
  return false;
}

// The fullest row of text above the first full row with numbers. Of equals the last, since a title may hold delimiters.
size_t find_header(const Records& records) {
  std::vector<RowFacts> rows(std::min(records.size(), kSampleRows));
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = facts_of(records, row);
  const size_t usual = commonest(records, [&](size_t row) { return rows[row].filled; }).first;
  const bool is_numeric =
      rows.back().numbers > 0 && std::ranges::count(rows, 0U, &RowFacts::numbers) * 2 <= std::ssize(rows) + 2;
  const auto is_wide = [&](const RowFacts& row) { return row.filled * 2 >= usual && (row.filled > 1 || usual == 1); };
  const auto fullness = [&](size_t row) { return std::min(rows[row].filled, usual); };
  std::optional<size_t> header;
  for (size_t row = 0; row < rows.size() && (rows[row].numbers == 0 || fullness(row) < usual); ++row) {
    if (rows[row].numbers > 0 || !is_wide(rows[row])) continue;
    if (header && records.cell(row, 0) == records.cell(*header, 0) && fullness(row) == fullness(*header)) break;
    const bool seems_data = rows[row].has_value_word ||
                            (header && rows[row].filled < rows[*header].filled && has_gap(records, row, *header));
    const bool wins_tie = is_numeric && !seems_data;
    if (!header || fullness(row) + (wins_tie ? 1 : 0) > fullness(*header)) header = row;
  }
  if (header) return *header;
  // Columns may be called by numbers, and one of two may have no name.
  const auto wide = static_cast<size_t>(std::ranges::find_if(rows, is_wide) - rows.begin());
  if (wide == rows.size()) return 0;
  const bool is_under_index = wide > 0 && usual == 2 && records.cell(wide - 1, 0).empty();
  return is_under_index ? wide - 1 : wide;
}

// The one that splits the most rows alike. Commas come last, because numbers and names hold them too.
char find_delimiter(std::string_view text) {
  char best = '\0';
  size_t most = 0;
  for (const char delimiter : {'\t', ';', '|', ','}) {
    Records sample;
    try {
      Splitter(text, delimiter).read(sample, kSampleRows);
    } catch (const Error&) {
      // The rows before a fault in the quotes still count. If this is the delimiter, reading reports the fault.
      const size_t broken = sample.rows.empty() ? 0 : sample.size() - 1;
      sample.cell_bounds.resize(sample.rows.empty() ? 1 : sample.rows[broken].first_cell + 1);
      sample.rows.resize(broken);
    }
    size_t split = 0;
    for (size_t row = 0; row < sample.size(); ++row) split += sample.width(row) > 1 ? 1 : 0;
    if (split == 0) continue;
    // Rows of one cell may be titles, and each gets a width of its own.
    const auto width = [&](size_t row) { return sample.width(row) > 1 ? sample.width(row) : text.size() + row; };
    const size_t alike = commonest(sample, width).second;
    const size_t header = find_header(sample);
    const RowFacts names = facts_of(sample, header);
    const bool is_one_column =
        sample.width(header) == 1 || sample.width(sample.size() - 1) * split * 2 < sample.size() ||
        (header > 0 && delimiter == ',' && names.numbers == names.filled && sample.width(header - 1) == 1);
    if (!is_one_column && alike > most) {
      best = delimiter;
      most = alike;
    }
  }
  return best;
}

void check_widths(const Records& records) {
  const size_t names = records.width(records.header);
  // Some programs end every row but the header with a delimiter.
  const size_t usual = commonest(records, [&](size_t row) { return records.width(row); }).first;
  for (size_t row = records.header + 1; row < records.size(); ++row) {
    const size_t width = records.width(row);
    bool is_too_wide = width > std::max(names, usual);
    for (size_t column = names; column < width; ++column) is_too_wide |= !records.cell(row, column).empty();
    if (is_too_wide) {
      fail("row {} has {} cells, but the header in row {} has {}. A cell that holds {} must be in quotes.",
           records.rows[row].number, width, records.rows[records.header].number, names,
           records.delimiter == '\t' ? "a tab" : quote({&records.delimiter, 1}));
    }
  }
}

}  // namespace

Records read_csv(std::string bytes, const std::string& encoding) {
  std::string text = decoded(std::move(bytes), encoding);
  // Excel's own way to name the delimiter. It does not show that line as a row.
  const size_t first_line = text.find_first_of("\r\n");
  const bool is_declared = first_line == 5 && text.starts_with("sep=");
  const char delimiter = is_declared ? text[4] : find_delimiter(text);
  if (is_declared) text.erase(0, text.compare(5, 2, "\r\n") == 0 ? 7 : 6);

  Records records;
  records.text.reserve(text.size());
  Splitter(text, delimiter).read(records, text.size());
  if (records.rows.empty()) fail("the table is empty");
  records.header = find_header(records);
  check_widths(records);
  return records;
}

}  // namespace backflow::data
