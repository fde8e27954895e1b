// Readers for the kinds of word that flags take.
#pragma once

#include <charconv>
#include <optional>

#include "cli/parser.h"

namespace backflow::cli {

std::string join(const std::vector<std::string>& words, std::string_view separator);

Reader text(std::string& target);
/// A name that is given twice counts once.
Reader names(std::vector<std::string>& target);
/// Finite, and not negative.
Reader number(std::optional<double>& target);
Reader file_ending_in(std::string& target, std::vector<std::string> endings);

template <class T>
bool parse_number(const std::string& word, T& value) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && end == word.data() + word.size();
}

template <class T>
Reader whole_number(T& target, T least) {
  return [&target, least](const std::string& word) {
    if (!parse_number(word, target) || target < least) throw UsageError("a whole number from " + std::to_string(least));
  };
}

template <class T>
Reader choice(T& target, std::vector<std::pair<std::string, T>> choices) {
  return [&target, choices = std::move(choices)](const std::string& word) {
    std::vector<std::string> known;
    for (const auto& [name, value] : choices) {
      if (name == word) return void(target = value);
      known.push_back(name);
    }
    throw UsageError("one of " + join(known, ", "));
  };
}

}  // namespace backflow::cli
