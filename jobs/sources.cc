#include "jobs/sources.h"

#include <algorithm>
#include <set>

#include "data/sheet.h"
#include "runtime/fail.h"
#include "train/batches.h"

namespace backflow {
namespace {

// The columns of training, unless the user names others.
Encoding adapted(Encoding known, const Source& source) {
  if (source.list.empty() || source.list == known.list) return known;
  const data::Sheet& sheet = data::Sheet::of(*source.table());
  const std::optional<std::string_view> class_name = data::class_column(source.list);
  const auto [asked, is_one_hot] = sheet.select(class_name.value_or(source.list));
  const auto require = [&](bool matches) {
    if (matches) return;
    fail("{} was trained on {}, which {} does not match. Leave the columns out, and they are found by name.",
         quote(source.blob), quote(known.list), quote(source.list));
  };
  require(class_name.has_value() != known.classes.empty());
  if (asked.size() == 1 && known.columns.size() == 1) {
    known.columns = {sheet.names[asked[0]]};
    known.list = source.list;
  }
  std::set<size_t> unknown(asked.begin(), asked.end());
  for (size_t i = 0; i < known.columns.size(); ++i) {
    const std::string& name = known.columns[i];
    const size_t column = sheet.find(name);
    // Weights of the first release may depend on a column that ranges and globs now pass over.
    if (unknown.erase(column) == 0 && !data::is_made_up(name)) {
      fail("{} was trained on the column {}, which is not among {}", quote(source.blob), quote(name),
           quote(source.list));
    }
    require(!is_one_hot[column] || (i < known.categories.size() && !known.categories[i].empty()));
  }
  require(unknown.empty());
  return known;
}

}  // namespace

int64_t Source::rows() const {
  return table() != nullptr ? table()->rows() : count_rows({{blob, std::get<Tensor>(content)}});
}

Source Source::take(std::span<const int64_t> rows) const {
  if (table() != nullptr) return {blob, path, list, table()->take(rows)};
  return {blob, path, list, take_rows(std::get<Tensor>(content), rows)};
}

std::vector<Source> open_feeds(const std::vector<LoadedModel::Feed>& feeds, const std::string& text_encoding) {
  std::vector<Source> sources;
  sources.reserve(feeds.size());
  for (const LoadedModel::Feed& feed : feeds) {
    Source source{feed.blob, feed.path, feed.columns};
    const auto earlier = std::ranges::find(sources, source.path, &Source::path);
    source.content =
        earlier != sources.end() ? earlier->content : data::load_array_or_table(source.path, text_encoding);
    if (source.table() == nullptr && !source.list.empty()) {
      fail("{}: the file is an array, so it has no columns {}", source.path, quote(source.list));
    }
    sources.push_back(std::move(source));
  }
  return sources;
}

Encoding encoding_for(const Source& source, const Encodings& known, const EncodingOptions& options) {
  const auto found = known.find(source.blob);
  if (found == known.end()) return fit_encoding(*source.table(), source.list, options);
  Encoding encoding = adapted(found->second, source);
  if (!encoding.classes.empty()) return encoding;
  encoding.dtype = options.dtype;
  if (options.missing == Missing::kMean && encoding.fill.empty()) data::fit_fill(*source.table(), encoding);
  return encoding;
}

bool is_same_request(const Encoding& a, const Encoding& b) {
  return a.list == b.list && a.mean.empty() == b.mean.empty() && a.fill.empty() == b.fill.empty();
}

}  // namespace backflow
