#include "runtime/fail.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "runtime/text.h"

namespace backflow {
namespace {

char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

// Levenshtein distance that ignores case and counts a swap of neighbours as one edit.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1);
  std::vector<size_t> old(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (lower(a[i - 1]) == lower(b[j - 1]) ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

}  // namespace

struct detail::Fault {
  [[noreturn]] void raise(const std::string& message) && {
    Error error(message);
    error.fault_ = std::make_shared<const Fault>(std::move(*this));
    throw Error(error);
  }

  Error::Kind kind;
  std::string cause;
  std::vector<Error::Place> places;
};

Error::Kind Error::kind() const { return fault_ == nullptr ? Kind::kInvalid : fault_->kind; }

const std::vector<Error::Place>& Error::places() const {
  static const std::vector<Place> none;
  return fault_ == nullptr ? none : fault_->places;
}

std::string Error::cause() const { return fault_ == nullptr ? what() : fault_->cause; }

void throw_error(Error::Kind kind, fmt::string_view format, fmt::format_args args) {
  const std::string message = fmt::vformat(format, args);
  detail::Fault{kind, message}.raise(message);
}

void fail_again(const Error& error, const std::string& message, std::optional<Error::Place> place) {
  detail::Fault fault{error.kind(), error.cause(), error.places()};
  if (place) fault.places.insert(fault.places.begin(), std::move(*place));
  std::move(fault).raise(message);
}

std::string quote(std::string_view name) { return '"' + visible(name) + '"'; }

std::string printable(std::string_view name) {
  std::string quoted = quote(name);
  return !name.empty() && quoted.size() == name.size() + 2 ? std::string(name) : quoted;
}

std::string did_you_mean(std::string_view word, std::span<const std::string> candidates) {
  constexpr size_t kLongestWord = 256;  // The distance is quadratic.
  if (word.size() > kLongestWord) return {};
  const std::string* best = nullptr;
  size_t best_distance = (word.size() + 2) / 3 + 1;
  for (const std::string& candidate : candidates) {
    if (candidate.size() > 2 * word.size() || candidate == word) continue;
    const size_t distance = edit_distance(word, candidate);
    if (distance < best_distance) {
      best = &candidate;
      best_distance = distance;
    }
  }
  return best == nullptr ? std::string() : fmt::format(" Did you mean {}?", quote(*best));
}

std::string describe(DType dtype, const Shape& shape) { return std::string(to_string(dtype)) + to_string(shape); }

}  // namespace backflow
