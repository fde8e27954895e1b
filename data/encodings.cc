// From a table's columns to tensors.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <set>

#include "data/numbers.h"
#include "data/sheet.h"

namespace backflow {
namespace {

using data::Sheet;

std::string_view class_at(const Sheet& sheet, size_t row, size_t column) {
  const std::string_view name = sheet.records.cell(row, column);
  if (name.empty()) sheet.fail_at(row, column, "is empty, but a class is needed. Fill it in, or remove the row.");
  return name;
}

// Sorted, so that their numbers do not depend on the order of the rows: by value if all are numbers.
std::vector<std::string> classes_in(const Table& table, size_t column) {
  const Sheet& sheet = Sheet::of(table);
  std::map<std::string_view, int64_t> first_rows;
  for (const int64_t row : Sheet::rows_of(table)) first_rows.emplace(class_at(sheet, row, column), row);
  const bool are_numbers =
      std::ranges::all_of(first_rows, [](const auto& entry) { return data::parse_number(entry.first).has_value(); });
  std::multimap<double, std::string_view> sorted;
  for (const auto& [name, row] : first_rows) {
    sorted.emplace(are_numbers ? data::parse_number(name).value_or(data::Number()).value : 0, name);
  }
  std::vector<std::string> classes;
  classes.reserve(sorted.size());
  for (auto entry = sorted.begin(); entry != sorted.end(); ++entry) {
    if (are_numbers && entry != sorted.begin() && entry->first == std::prev(entry)->first &&
        std::abs(entry->first) < 0x1p53) {
      sheet.fail_at(first_rows[entry->second], column,
                    fmt::format("is the same number as the class {}. Spell them alike.", quote(classes.back())));
    }
    classes.emplace_back(entry->second);
  }
  return classes;
}

// Welford's method, which keeps its digits when the mean is large.
void fit_moments(const Table& table, const std::vector<size_t>& columns, Encoding& encoding) {
  data::NumberReader number_at(Sheet::of(table));
  std::vector<double> squares(columns.size());
  encoding.mean.resize(columns.size());
  double count = 0;
  for (const int64_t row : Sheet::rows_of(table)) {
    ++count;
    for (size_t i = 0; i < columns.size(); ++i) {
      const double value = number_at(row, columns[i]);
      if (std::abs(value) > FLT_MAX) Sheet::of(table).fail_at(row, columns[i], "is too large for float32");
      const double step = value - encoding.mean[i];
      encoding.mean[i] += step / count;
      squares[i] += step * (value - encoding.mean[i]);
    }
  }
  encoding.deviation.reserve(columns.size());
  // A column that never varies is only centred.
  for (const double sum : squares) encoding.deviation.push_back(sum > 0 ? std::sqrt(sum / count) : 1);
}

Tensor encode_classes(const Table& table, size_t column, const std::vector<std::string>& classes) {
  const Sheet& sheet = Sheet::of(table);
  std::unordered_map<std::string_view, int32_t> numbers;
  for (const std::string& name : classes) numbers.emplace(name, static_cast<int32_t>(numbers.size()));
  Tensor labels = Tensor::uninitialized(DType::kInt32, {table.rows()});
  auto* to = labels.mutable_data<int32_t>();
  for (const int64_t row : Sheet::rows_of(table)) {
    const std::string_view name = class_at(sheet, row, column);
    const auto found = numbers.find(name);
    if (found == numbers.end()) {
      sheet.fail_at(row, column, "is a class that training never saw." + did_you_mean(name, classes));
    }
    *to++ = found->second;
  }
  return labels;
}

}  // namespace

std::optional<std::string_view> data::class_column(std::string_view list) {
  constexpr std::string_view kSuffix = "@class";
  if (!list.ends_with(kSuffix)) return std::nullopt;
  return list.substr(0, list.size() - kSuffix.size());
}

Encoding fit_encoding(const Table& table, std::string_view list, bool standardize) {
  if (table.rows() == 0) fail("an encoding cannot be fitted to no rows");
  const Sheet& sheet = Sheet::of(table);
  const std::optional<std::string_view> class_name = data::class_column(list);
  if (class_name && class_name->find("@class") != std::string_view::npos) {
    fail("{}: a blob takes one column of classes, not {}", sheet.path, quote(list));
  }
  Encoding encoding{.list = std::string(list), .columns = table.columns(class_name.value_or(list))};
  const std::vector<size_t> columns = sheet.select(class_name.value_or(list));
  if (class_name && columns.size() > 1) {
    fail("{}: @class takes one column, but {} names {}", sheet.path, quote(list), columns.size());
  }
  if (class_name) {
    encoding.classes = classes_in(table, columns[0]);
  } else if (standardize) {
    fit_moments(table, columns, encoding);
  }
  return encoding;
}

Tensor encode(const Table& table, const Encoding& encoding) {
  const Sheet& sheet = Sheet::of(table);
  const size_t moments = encoding.mean.empty() ? 0 : encoding.columns.size();
  if (encoding.mean.size() != moments || encoding.deviation.size() != moments ||
      (!encoding.classes.empty() && encoding.columns.size() != 1)) {
    fail("the encoding of {} does not fit its {} columns", quote(encoding.list), encoding.columns.size());
  }
  std::vector<size_t> columns;
  columns.reserve(encoding.columns.size());
  for (const std::string& name : encoding.columns) columns.push_back(sheet.find(name));
  if (std::set(columns.begin(), columns.end()).size() < columns.size()) {
    fail("{}: two of the columns {} differ only in letter case or spacing, and the table has just one of them",
         sheet.path, quote(encoding.list));
  }
  if (!encoding.classes.empty()) return encode_classes(table, columns[0], encoding.classes);

  data::NumberReader number_at(sheet);
  Tensor numbers = Tensor::uninitialized(DType::kFloat32, {table.rows(), std::ssize(columns)});
  auto* to = numbers.mutable_data<float>();
  for (const int64_t row : Sheet::rows_of(table)) {
    for (size_t i = 0; i < columns.size(); ++i) {
      double value = number_at(row, columns[i]);
      if (moments > 0) value = (value - encoding.mean[i]) / encoding.deviation[i];
      if (!(std::abs(value) <= FLT_MAX)) sheet.fail_at(row, columns[i], "is too large for float32");
      *to++ = static_cast<float>(value);
    }
  }
  return numbers;
}

}  // namespace backflow
