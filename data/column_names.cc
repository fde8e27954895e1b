#include "data/column_names.h"

#include <algorithm>
#include <numeric>

#include "data/numbers.h"
#include "runtime/fail.h"
#include "runtime/glob.h"
#include "runtime/text.h"

namespace backflow::data {
namespace {

// Without letter case, spaces and underscores.
std::string folded(std::string_view name) {
  std::string key;
  if (name.starts_with("# ")) name.remove_prefix(2);  // NumPy writes its header as a comment.
  for (; !(name = trimmed(name)).empty(); name.remove_prefix(1)) {
    if (name[0] != '_') key += name[0];
  }
  return case_folded(key);
}

// At the commas outside double quotes, which are dropped.
std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items(1);
  bool is_quoted = false;
  for (const char c : list) {
    if (c == '"') {
      is_quoted = !is_quoted;
    } else if (c == ',' && !is_quoted) {
      items.emplace_back();
    } else {
      items.back() += c;
    }
  }
  return items;
}

}  // namespace

bool is_made_up(std::string_view name) {
  // Each further round of saving and reading adds one: "Unnamed: 0.1".
  constexpr std::string_view kStart = "Unnamed: ";
  return name.starts_with(kStart) && name.find_first_not_of("0123456789.", kStart.size()) == std::string_view::npos;
}

ColumnNames::ColumnNames(std::vector<std::string> names, int64_t header_row)
    : names_(std::move(names)), header_row_(header_row) {
  for (size_t column = 0; column < names_.size(); ++column) {
    if (names_[column].empty()) continue;
    exact_[names_[column]].push_back(column);
    folded_[folded(names_[column])].push_back(column);
  }
}

const std::vector<size_t>* ColumnNames::matches(std::string_view name) const {
  if (const auto found = exact_.find(with_joined_accents(trimmed(name))); found != exact_.end()) return &found->second;
  const auto found = folded_.find(folded(name));
  return found == folded_.end() ? nullptr : &found->second;
}

size_t ColumnNames::find(std::string_view name) const {
  constexpr size_t kMostListed = 12;
  const std::vector<size_t>* columns = matches(name);
  if (columns != nullptr && columns->size() == 1) return columns->front();
  if (columns != nullptr) {
    fail("columns {} and {} of the header in row {} are both called {}. Rename one.", (*columns)[0] + 1,
         (*columns)[1] + 1, header_row_, quote(name));
  }
  std::string listed;
  for (size_t i = 0; i < std::min(size(), kMostListed); ++i) listed += (i == 0 ? "" : ", ") + quote(names_[i]);
  fail("there is no column {}.{} The header, in row {}, has {}{}", quote(name), did_you_mean(name, names_), header_row_,
       listed, size() > kMostListed ? " and more." : ".");
}

std::vector<size_t> ColumnNames::range(std::string_view from, std::string_view to, std::string_view item) const {
  const size_t first = from.empty() ? 0 : find(from);
  const size_t last = to.empty() ? size() - 1 : find(to);
  if (first > last) fail("in the range {}, {} comes after {}", quote(item), quote(names_[first]), quote(names_[last]));
  std::vector<size_t> columns;
  for (size_t column = first; column <= last; ++column) {
    const bool is_spelt_out = (column == first && !from.empty()) || (column == last && !to.empty());
    if (is_spelt_out || !(names_[column].empty() || is_made_up(names_[column]))) columns.push_back(column);
  }
  return columns;
}

std::vector<size_t> ColumnNames::expand(std::string_view item) const {
  if (matches(item) != nullptr) return {find(item)};
  for (const std::string_view dots : {":", ".."}) {
    // A name may hold the dots too, so take the place where both sides are names, or else the last.
    size_t at = item.find(dots);
    if (at == std::string_view::npos) continue;
    const auto is_end = [&](std::string_view name) { return name.empty() || matches(name) != nullptr; };
    while (!(is_end(item.substr(0, at)) && is_end(item.substr(at + dots.size()))) && at != item.rfind(dots)) {
      at = item.find(dots, at + 1);
    }
    return range(item.substr(0, at), item.substr(at + dots.size()), item);
  }
  if (!is_glob(item)) return {find(item)};
  const std::string pattern = folded(item);
  std::vector<size_t> columns;
  for (size_t column = 0; column < size(); ++column) {
    if (!names_[column].empty() && matches_glob(pattern, folded(names_[column]))) columns.push_back(column);
  }
  if (columns.empty()) fail("no column matches {}", quote(item));
  // A glob that matches nothing else, such as Unnamed*, means them.
  const auto has_no_name = [&](size_t column) { return is_made_up(names_[column]); };
  if (!std::ranges::all_of(columns, has_no_name)) std::erase_if(columns, has_no_name);
  return columns;
}

Selection ColumnNames::select(std::string_view list) const {
  constexpr std::string_view kOneHot = "@onehot";
  std::vector<bool> is_one_hot(size());
  if (!list.empty() && matches(list) != nullptr) return {{find(list)}, is_one_hot};
  std::vector<size_t> columns;
  std::vector<bool> is_passed(size());
  bool has_inclusion = false;
  bool is_named = false;
  for (const std::string& given : split_list(list.empty() ? "*" : list)) {
    std::string_view item = trimmed(given);
    if ((item.starts_with('-') || item.starts_with('!')) && matches(item) == nullptr) {
      for (const size_t column : expand(item.substr(1))) is_passed[column] = true;
      continue;
    }
    has_inclusion = true;
    is_named |= item != "*";
    const bool has_suffix = item.ends_with(kOneHot) && matches(item) == nullptr;
    if (has_suffix) item.remove_suffix(kOneHot.size());
    for (const size_t column : expand(item)) {
      columns.push_back(column);
      if (has_suffix) is_one_hot[column] = true;
    }
  }
  if (!has_inclusion) columns = expand("*");
  std::erase_if(columns, [&](size_t column) {
    const bool is_dropped = is_passed[column];
    is_passed[column] = true;
    return is_dropped;
  });
  if (columns.empty()) fail("{} leaves no column", quote(list));
  if (!is_named && std::ranges::none_of(names_, is_made_up) &&
      std::ranges::all_of(columns, [&](size_t column) { return parse_number(names_[column]).has_value(); })) {
    fail(
        "row {} holds numbers, so the table seems to have no header. Add one or, if they are the names, ask for "
        "{}.",
        header_row_, quote(names_[columns.front()] + ":" + names_[columns.back()]));
  }
  return {columns, is_one_hot};
}

}  // namespace backflow::data
