#include "cli/feeds.h"

#include <unistd.h>

#include <set>

#include "data/sheet.h"
#include "train/batches.h"

namespace backflow::cli {
namespace {

// Paths and columns may both hold colons, so the path is the shortest start that exists.
size_t end_of_path(const std::string& word) {
  const auto exists = [&](size_t length) { return ::access(word.substr(0, length).c_str(), F_OK) == 0; };
  if (exists(word.size())) return word.size();
  for (size_t colon = word.find(':'); colon != std::string::npos; colon = word.find(':', colon + 1)) {
    if (exists(colon)) return colon;
  }
  return std::min(word.find(':'), word.size());
}

// The columns of training, unless the user names others.
Encoding adapted(Encoding known, const Source& source, const Table& table) {
  if (source.list.empty() || source.list == known.list) return known;
  const std::optional<std::string_view> class_name = data::class_column(source.list);
  const std::vector<std::string> asked = table.columns(class_name.value_or(source.list));
  if (class_name.has_value() == known.classes.empty() || asked.size() != known.columns.size()) {
    fail("{} was trained on {}, which {} does not match. Leave the columns out, and they are found by name.",
         quote(source.blob), quote(known.list), quote(source.list));
  }
  if (asked.size() == 1) {
    known.columns = asked;
    known.list = source.list;
  }
  const std::set<std::string> given(asked.begin(), asked.end());
  const data::Sheet& sheet = data::Sheet::of(table);
  for (const std::string& name : known.columns) {
    if (!given.contains(sheet.names[sheet.find(name)])) {
      fail("{} was trained on the column {}, which is not among {}", quote(source.blob), quote(name),
           quote(source.list));
    }
  }
  return known;
}

}  // namespace

std::string path_of(const Feed& feed) { return feed.file.substr(0, end_of_path(feed.file)); }

int64_t Source::rows() const {
  return table() != nullptr ? table()->rows() : count_rows({{blob, std::get<Tensor>(content)}});
}

Source Source::take(std::span<const int64_t> rows) const {
  if (table() != nullptr) return {blob, path, list, table()->take(rows)};
  return {blob, path, list, take_rows(std::get<Tensor>(content), rows)};
}

std::vector<Source> open_feeds(const std::vector<Feed>& feeds) {
  std::vector<Source> sources;
  sources.reserve(feeds.size());
  for (const Feed& feed : feeds) {
    const size_t end = end_of_path(feed.file);
    Source source{feed.blob, feed.file.substr(0, end), feed.file.substr(std::min(end + 1, feed.file.size()))};
    const auto earlier = std::ranges::find(sources, source.path, &Source::path);
    source.content = earlier != sources.end() ? earlier->content : data::load_array_or_table(source.path);
    if (source.table() == nullptr && !source.list.empty()) {
      fail("{}: the file is an array, so it has no columns {}", source.path, quote(source.list));
    }
    sources.push_back(std::move(source));
  }
  return sources;
}

Tensor read_source(const Source& source, Encodings& encodings, bool standardize) {
  const Table* table = source.table();
  auto known = encodings.find(source.blob);
  if (table == nullptr) {
    if (known != encodings.end() && !known->second.mean.empty()) {
      warn(fmt::format("{} was trained on standardised columns, but the array {} is fed as it is", quote(source.blob),
                       source.path));
    }
    return std::get<Tensor>(source.content);
  }
  if (known != encodings.end()) return encode(*table, known->second = adapted(known->second, source, *table));
  return encode(*table, encodings[source.blob] = fit_encoding(*table, source.list, standardize));
}

}  // namespace backflow::cli
