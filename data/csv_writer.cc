#include <backflow/table.h>

#include <algorithm>
#include <set>

#include "data/numbers.h"
#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow {
namespace {

bool could_be_formula(std::string_view text) {
  const std::string_view core = data::trimmed(text);
  return !core.empty() && std::string_view("=+-@").find(core[0]) != std::string_view::npos && !data::parse_number(core);
}

void append_text(std::string& line, std::string_view text) {
  const bool is_quoted = text.empty() || text.find_first_of(",;\t\r\n\"") != std::string_view::npos;
  if (is_quoted) line += '"';
  if (could_be_formula(text)) line += '\'';
  for (size_t at = 0; at < text.size(); ++at) {
    line.append(text[at] == '"' ? 2 : 1, text[at]);
    // A spreadsheet that expects semicolons starts a cell after one, in spite of the quotes.
    if (text[at] == ';' && could_be_formula(text.substr(at + 1, text.find(';', at + 1) - at - 1))) line += '\'';
  }
  if (is_quoted) line += '"';
}

// The shortest text that reads back as the same number.
void append_number(std::string& line, const Tensor& wide, int64_t at) {
  switch (wide.dtype()) {
    case DType::kFloat32:
      line += fmt::format("{}", wide.data<float>()[at]);
      break;
    case DType::kFloat64:
      line += fmt::format("{}", wide.data<double>()[at]);
      break;
    case DType::kUint64:
      line += fmt::format("{}", wide.data<uint64_t>()[at]);
      break;
    default:
      line += fmt::format("{}", wide.data<int64_t>()[at]);
  }
}

int64_t rows_of(const Column& column) {
  return !column.text.empty() ? std::ssize(column.text) : column.numbers.rank() > 0 ? column.numbers.shape()[0] : 1;
}

bool is_ascii(std::string_view text) {
  return std::ranges::none_of(text, [](char c) { return (c & 0x80) != 0; });
}

}  // namespace

void save_table(const std::vector<Column>& columns, const std::string& path) {
  constexpr size_t kChunk = size_t{1} << 20;
  if (columns.empty() || rows_of(columns[0]) == 0) fail("{}: there is nothing to write", path);
  const char delimiter = file_ending(path) == ".tsv" ? '\t' : ',';
  const int64_t rows = rows_of(columns[0]);
  std::string text;
  std::set<std::string> names;
  std::vector<Tensor> numbers;
  numbers.reserve(columns.size());
  bool needs_mark = false;
  for (const Column& column : columns) {
    if (rows_of(column) != rows) {
      fail("{}: the column {} has {} rows, but {} has {}", path, quote(column.name), rows_of(column),
           quote(columns[0].name), rows);
    }
    const DType dtype = column.numbers.dtype();
    numbers.push_back(column.numbers.cast(is_float(dtype) || dtype == DType::kUint64 ? dtype : DType::kInt64));
    needs_mark |= !is_ascii(column.name) || !std::ranges::all_of(column.text, is_ascii);
    const int64_t width = column.text.empty() ? column.numbers.size() / rows : 1;
    for (int64_t i = 0; i < width; ++i) {
      std::string name = width == 1 ? column.name : fmt::format("{}[{}]", column.name, i);
      while (!names.insert(name).second) name += "_2";
      append_text(text, name);
      text += delimiter;
    }
  }
  if (text.empty()) fail("{}: there is nothing to write", path);
  text.back() = '\n';

  OutputFile file(path);
  // Without a byte-order mark, Excel takes UTF-8 for the system's old code page.
  if (needs_mark) file.write("\xef\xbb\xbf");
  for (int64_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < columns.size(); ++i) {
      const bool is_text = !columns[i].text.empty();
      const int64_t width = is_text ? 1 : numbers[i].size() / rows;
      for (int64_t at = row * width; at < (row + 1) * width; ++at) {
        is_text ? append_text(text, columns[i].text[row]) : append_number(text, numbers[i], at);
        text += delimiter;
      }
    }
    text.back() = '\n';
    if (text.size() > kChunk) file.write(std::exchange(text, {}));
  }
  file.write(text);
  file.commit();
}

}  // namespace backflow
