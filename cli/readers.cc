#include "cli/readers.h"

#include <algorithm>
#include <cmath>

#include "runtime/file.h"

namespace backflow::cli {

std::string join(const std::vector<std::string>& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) text.append(text.empty() ? "" : separator).append(word);
  return text;
}

Reader text(std::string& target) {
  return [&target](const std::string& word) {
    if (word.empty()) throw UsageError("a name");
    target = word;
  };
}

Reader names(std::vector<std::string>& target) {
  return [&target](const std::string& word) {
    if (std::find(target.begin(), target.end(), word) == target.end()) target.push_back(word);
  };
}

Reader number(std::optional<double>& target) {
  return [&target](const std::string& word) {
    if (!parse_number(word, target.emplace()) || !std::isfinite(*target) || *target < 0) {
      throw UsageError("a number, 0 or more");
    }
  };
}

Reader file_ending_in(std::string& target, std::vector<std::string> endings) {
  return [&target, endings = std::move(endings)](const std::string& word) {
    if (std::find(endings.begin(), endings.end(), file_ending(word)) == endings.end()) {
      throw UsageError("a name that ends in " + join(endings, " or "));
    }
    target = word;
  };
}

}  // namespace backflow::cli
