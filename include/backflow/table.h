// Tables as spreadsheets save them, and how their columns become tensors.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <backflow/tensor.h>

namespace backflow {

namespace data {
class Sheet;
}

/// The rows under a header. Copies share their cells. A column's name matches in any letter case and spacing.
class Table {
 public:
  int64_t rows() const { return std::ssize(rows_); }
  /// The names that a list such as "age, height:weight, pixel*, -pixel0" stands for. An empty list is every column
  /// that has a name. "Unnamed: 0", as pandas calls a column without one, is taken only if it is spelt out.
  std::vector<std::string> columns(std::string_view list = {}) const;
  std::vector<std::string> text(std::string_view column) const;
  /// These rows, counted from 0. Errors still give the row's number in the file.
  Table take(std::span<const int64_t> rows) const;

 private:
  friend class data::Sheet;

  std::shared_ptr<const data::Sheet> sheet_;
  std::vector<int64_t> rows_;
};

/// Reads CSV or TSV, plain or gzipped, whatever the file is called. The text is UTF-8, UTF-16 or Windows-1252.
Table load_table(const std::string& path);
/// The same for text in another encoding, by its iconv name, such as "SHIFT_JIS". An empty name is none.
Table load_table(const std::string& path, const std::string& encoding);

/// How columns become one tensor. It is fitted to the training rows, and then applied to all others.
struct Encoding {
  std::string list;                  ///< What it was fitted to.
  std::vector<std::string> columns;  ///< Found by name, in whatever order a table has them.
  std::vector<std::string> classes;  ///< For a column of class names, in the order of their numbers.
  std::vector<double> mean;          ///< Of each feature, if they are standardised.
  std::vector<double> deviation;
  /// If any column is one-hot: for each column its categories, which are a feature each. None for a column of numbers.
  std::vector<std::vector<std::string>> categories;
  std::vector<double> fill;       ///< Of each feature, what a gap stands for. Without them a gap is an error.
  DType dtype = DType::kFloat32;  ///< Of the features.

  bool operator==(const Encoding&) const = default;
};

/// What becomes of a gap: an empty cell, or a word such as NA among numbers.
enum class Missing : uint8_t { kRefuse, kMean };

struct EncodingOptions {
  bool standardize = false;  ///< One-hot features stay 0 and 1.
  Missing missing = Missing::kRefuse;
  DType dtype = DType::kFloat32;  ///< Integers can be neither standardised nor filled with a mean.
};

/// `list` names columns of numbers, and of categories as "NAME@onehot". Or it is "NAME@class", to which no option
/// applies.
Encoding fit_encoding(const Table& table, std::string_view list, const EncodingOptions& options);
Encoding fit_encoding(const Table& table, std::string_view list, bool standardize = false);

/// [rows, features] of the encoding's type, or int32[rows] for classes. True and False are 1 and 0. Throws at a cell
/// that is no number of that type, or not a known class or category.
Tensor encode(const Table& table, const Encoding& encoding);

/// By the blob that each one feeds.
using Encodings = std::map<std::string, Encoding, std::less<>>;

/// Adds the encodings to weights that are about to be saved, in any format.
void store_encodings(const Encodings& encodings, TensorMap& weights);
/// Those among loaded weights or a net's initializers, if any.
Encodings stored_encodings(const TensorMap& weights);

/// A column to write: text or, if there is none, a tensor. One with several elements in a row fills NAME[0], NAME[1]...
struct Column {
  std::string name;
  std::vector<std::string> text;
  Tensor numbers;
};

/// Writes CSV, or TSV if the name ends in `.tsv`. Text that a spreadsheet would take for a formula gets a leading `'`.
void save_table(const std::vector<Column>& columns, const std::string& path);

}  // namespace backflow
