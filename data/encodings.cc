// From a table's columns to tensors.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <set>
#include <unordered_map>

#include "data/number_reader.h"
#include "runtime/dispatch.h"
#include "runtime/text.h"

namespace backflow {
namespace {

using data::Sheet;

constexpr std::string_view kNoClass = "is empty, but a class is needed. Fill it in, or remove the row.";

// The texts in a column. Sorted, so that their numbers do not depend on the order of the rows: by value if all are
// numbers. Among numbers, a word such as NA is a gap if `skips_gaps`; among other words it may well be a name.
std::vector<std::string> names_in_column(const Table& table, size_t column, bool skips_gaps) {
  const Sheet& sheet = Sheet::of(table);
  std::map<std::string_view, int64_t> first_rows;
  for (const int64_t row : Sheet::rows_of(table)) first_rows.emplace(sheet.records.cell(row, column), row);
  if (const auto empty = first_rows.extract(""); empty && !skips_gaps) sheet.fail_at(empty.mapped(), column, kNoClass);
  const auto is_gap = [](const auto& entry) { return data::marks_missing(entry.first); };
  const auto is_number = [](const auto& entry) { return data::parse_number(entry.first).has_value(); };
  const auto numbers = std::ranges::count_if(first_rows, is_number);
  if (skips_gaps && numbers > 0 && numbers + std::ranges::count_if(first_rows, is_gap) == std::ssize(first_rows)) {
    std::erase_if(first_rows, is_gap);
  }
  if (first_rows.empty()) fail("{}: the column {} has nothing but gaps", sheet.path, quote(sheet.names[column]));
  const bool are_numbers = numbers == std::ssize(first_rows);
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

struct TextHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};
using Places = std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>>;

// Cells have their accents joined, but stored names may not.
Places places_of(const std::vector<std::string>& names) {
  Places places;
  for (size_t place = 0; place < names.size(); ++place) {
    places.emplace(with_joined_accents(names[place]), static_cast<int32_t>(place));
  }
  return places;
}

Tensor encode_classes(const Table& table, size_t column, const std::vector<std::string>& classes) {
  const Sheet& sheet = Sheet::of(table);
  const Places numbers = places_of(classes);
  Tensor labels = Tensor::uninitialized(DType::kInt32, {table.rows()});
  auto* to = labels.mutable_data<int32_t>();
  for (const int64_t row : Sheet::rows_of(table)) {
    const std::string_view name = sheet.records.cell(row, column);
    if (name.empty()) sheet.fail_at(row, column, kNoClass);
    const auto found = numbers.find(name);
    if (found == numbers.end()) {
      sheet.fail_at(row, column, "is a class that training never saw." + did_you_mean(name, classes));
    }
    *to++ = found->second;
  }
  return labels;
}

// One of an encoding's columns, as it lies in a table, and the features that it gives.
struct Field {
  bool is_one_hot() const { return !categories.empty(); }
  size_t width() const { return std::max<size_t>(categories.size(), 1); }

  // Nothing for a gap.
  std::optional<int32_t> category_at(const Sheet& sheet, size_t row) const {
    const std::string_view name = sheet.records.cell(row, column);
    if (const auto found = places.find(name); found != places.end()) return found->second;
    if (name.empty() || data::marks_missing(name)) return std::nullopt;
    sheet.fail_at(row, column, "is a category that training never saw." + did_you_mean(name, categories));
  }

  size_t column;
  size_t first_feature;
  std::span<const std::string> categories;
  Places places;
};

size_t count_features(const std::vector<Field>& fields) {
  return fields.empty() ? 0 : fields.back().first_feature + fields.back().width();
}

// Throws if the encoding's parts do not fit each other, since it may come from a file.
std::vector<Field> fields_in(const Sheet& sheet, const Encoding& encoding) {
  const size_t count = encoding.columns.size();
  const auto require = [&](bool fits) {
    if (!fits) fail("the encoding of {} does not fit its {} columns", quote(encoding.list), count);
  };
  require((encoding.categories.empty() || encoding.categories.size() == count) &&
          (encoding.classes.empty() || count == 1));
  std::vector<Field> fields;
  std::set<size_t> distinct;
  for (size_t i = 0; i < count; ++i) {
    Field field{.column = sheet.find(encoding.columns[i]), .first_feature = count_features(fields)};
    if (!distinct.insert(field.column).second) {
      fail("{}: two of the columns {} differ only in letter case or spacing, and the table has just one of them",
           sheet.path, quote(encoding.list));
    }
    if (!encoding.categories.empty()) {
      field.categories = encoding.categories[i];
      field.places = places_of(encoding.categories[i]);
    }
    fields.push_back(std::move(field));
  }
  for (const std::vector<double>* values : {&encoding.mean, &encoding.fill}) {
    require(values->empty() || values->size() == count_features(fields));
  }
  require(encoding.deviation.size() == encoding.mean.size());
  if (!is_float(encoding.dtype) && !(encoding.mean.empty() && encoding.fill.empty())) {
    fail("{}: the columns {} are standardised or have their gaps filled, so they cannot be read as {}", sheet.path,
         quote(encoding.list), to_string(encoding.dtype));
  }
  return fields;
}

[[noreturn]] void fail_as_too_large(const Sheet& sheet, size_t row, size_t column, DType dtype) {
  sheet.fail_at(row, column, fmt::format("is too large for {}", to_string(dtype)));
}

// Of the cells that are no gaps.
struct Moments {
  // Welford's method, which keeps its digits when the mean is large.
  void add(double value) {
    const double step = value - mean;
    mean += step / ++count;
    squares += step * (value - mean);
  }

  double count = 0;
  double mean = 0;
  double squares = 0;
};

// For each feature. One that is one-hot has only a mean, its category's share.
std::vector<Moments> moments_of(const Table& table, const std::vector<Field>& fields, DType dtype, Missing missing) {
  const Sheet& sheet = Sheet::of(table);
  const double largest = dtype == DType::kFloat32 ? FLT_MAX : DBL_MAX;
  data::NumberReader reader(sheet);
  std::vector<Moments> moments(count_features(fields));
  for (const int64_t row : Sheet::rows_of(table)) {
    for (const Field& field : fields) {
      Moments* own = &moments[field.first_feature];
      if (field.is_one_hot()) {
        if (const std::optional<int32_t> place = field.category_at(sheet, row)) ++own[*place].count;
        continue;
      }
      const std::optional<double> value =
          missing == Missing::kMean ? reader.number_or_gap(row, field.column) : reader.number(row, field.column);
      if (!value) continue;
      own->add(*value);
      if (std::abs(*value) > largest || !std::isfinite(own->squares))
        fail_as_too_large(sheet, row, field.column, dtype);
    }
  }
  for (const Field& field : fields) {
    const std::span<Moments> own = std::span(moments).subspan(field.first_feature, field.width());
    double cells = 0;
    for (const Moments& feature : own) cells += feature.count;
    if (cells == 0 && missing == Missing::kMean) {
      fail("{}: the column {} has nothing but gaps, so it has no mean", sheet.path, quote(sheet.names[field.column]));
    }
    if (!field.is_one_hot()) continue;
    for (Moments& feature : own) feature.mean = feature.count / cells;
  }
  return moments;
}

void fit_statistics(const Table& table, bool standardize, Missing missing, Encoding& encoding) {
  if (!is_float(encoding.dtype)) {
    fail("{} can be neither standardised nor filled with a mean", to_string(encoding.dtype));
  }
  const std::vector<Field> fields = fields_in(Sheet::of(table), encoding);
  const std::vector<Moments> moments = moments_of(table, fields, encoding.dtype, missing);
  if (missing == Missing::kMean) {
    encoding.fill.clear();
    for (const Moments& feature : moments) encoding.fill.push_back(feature.mean);
  }
  if (!standardize || std::ranges::all_of(fields, &Field::is_one_hot)) return;
  encoding.mean.assign(moments.size(), 0);
  encoding.deviation.assign(moments.size(), 1);
  for (const Field& field : fields) {
    if (field.is_one_hot()) continue;
    const Moments& own = moments[field.first_feature];
    encoding.mean[field.first_feature] = own.mean;
    // A filled gap counts as a row, and adds no square. A column that never varies is only centred.
    if (own.squares > 0) encoding.deviation[field.first_feature] = std::sqrt(own.squares / table.rows());
  }
}

// Writes the features of one row after another.
template <class T>
class RowEncoder {
 public:
  RowEncoder(const Sheet& sheet, const Encoding& encoding) : sheet_(sheet), encoding_(encoding), reader_(sheet) {}

  void write(size_t row, const Field& field, T* features) {
    if (field.is_one_hot()) return write_one_hot(row, field, features);
    if constexpr (std::integral<T>) {
      features[field.first_feature] = reader_.integer<T>(row, field.column);
    } else {
      const size_t at = field.first_feature;
      double value = encoding_.fill.empty() ? reader_.number(row, field.column)
                                            : reader_.number_or_gap(row, field.column).value_or(encoding_.fill[at]);
      if (!encoding_.mean.empty()) value = (value - encoding_.mean[at]) / encoding_.deviation[at];
      if (!(std::abs(value) <= std::numeric_limits<T>::max()))
        fail_as_too_large(sheet_, row, field.column, dtype_of<T>());
      features[at] = static_cast<T>(value);
    }
  }

 private:
  void write_one_hot(size_t row, const Field& field, T* features) const {
    const std::optional<int32_t> place = field.category_at(sheet_, row);
    if (!place && encoding_.fill.empty()) {
      sheet_.fail_at(row, field.column,
                     "is a gap, but a category is needed. Fill it in, remove the row, or train with --missing mean.");
    }
    for (size_t i = 0, at = field.first_feature; i < field.width(); ++i, ++at) {
      features[at] = place ? static_cast<T>(std::cmp_equal(i, *place)) : static_cast<T>(encoding_.fill[at]);
    }
  }

  const Sheet& sheet_;
  const Encoding& encoding_;
  data::NumberReader reader_;
};

}  // namespace

std::optional<std::string_view> data::class_column(std::string_view list) {
  constexpr std::string_view kSuffix = "@class";
  if (!list.ends_with(kSuffix)) return std::nullopt;
  return list.substr(0, list.size() - kSuffix.size());
}

void data::fit_fill(const Table& table, Encoding& encoding) { fit_statistics(table, false, Missing::kMean, encoding); }

Encoding fit_encoding(const Table& table, std::string_view list, const EncodingOptions& options) {
  if (table.rows() == 0) fail("an encoding cannot be fitted to no rows");
  const Sheet& sheet = Sheet::of(table);
  const std::optional<std::string_view> class_name = data::class_column(list);
  if (class_name && class_name->find("@class") != std::string_view::npos) {
    fail("{}: a blob takes one column of classes, not {}", sheet.path, quote(list));
  }
  Encoding encoding{.list = std::string(list), .columns = table.columns(class_name.value_or(list))};
  const auto [columns, is_one_hot] = sheet.select(class_name.value_or(list));
  if (class_name) {
    if (columns.size() > 1)
      fail("{}: @class takes one column, but {} names {}", sheet.path, quote(list), columns.size());
    encoding.classes = names_in_column(table, columns[0], false);
    return encoding;
  }
  encoding.dtype = options.dtype;
  for (size_t i = 0; i < columns.size(); ++i) {
    if (!is_one_hot[columns[i]]) continue;
    encoding.categories.resize(columns.size());
    encoding.categories[i] = names_in_column(table, columns[i], true);
  }
  if (options.standardize || options.missing == Missing::kMean) {
    fit_statistics(table, options.standardize, options.missing, encoding);
  }
  return encoding;
}

Encoding fit_encoding(const Table& table, std::string_view list, bool standardize) {
  return fit_encoding(table, list, EncodingOptions{.standardize = standardize});
}

Tensor encode(const Table& table, const Encoding& encoding) {
  const Sheet& sheet = Sheet::of(table);
  const std::vector<Field> fields = fields_in(sheet, encoding);
  if (!encoding.classes.empty()) return encode_classes(table, fields[0].column, encoding.classes);

  const auto width = static_cast<int64_t>(count_features(fields));
  Tensor numbers = Tensor::uninitialized(encoding.dtype, {table.rows(), width});
  dispatch(encoding.dtype, [&]<class T>(T) {
    RowEncoder<T> encoder(sheet, encoding);
    T* features = numbers.mutable_data<T>();
    for (const int64_t row : Sheet::rows_of(table)) {
      for (const Field& field : fields) encoder.write(row, field, features);
      features += width;
    }
  });
  return numbers;
}

}  // namespace backflow
