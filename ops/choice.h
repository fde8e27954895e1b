#pragma once

#include <algorithm>

#include "graph/args.h"
#include "runtime/fail.h"

namespace backflow {

/// The place in `words` of a string argument. The first is the default.
inline size_t choice(Args args, std::string_view name, std::initializer_list<std::string_view> words) {
  const std::string_view word = args.text(name, *words.begin());
  const auto* found = std::find(words.begin(), words.end(), word);
  if (found != words.end()) return found - words.begin();
  std::string known;
  for (const std::string_view other : words) known += (known.empty() ? "" : ", ") + quote(other);
  fail("the argument {} is {}, but must be one of {}", quote(name), quote(word), known);
}

/// The same, as the word itself.
inline std::string_view chosen(Args args, std::string_view name, std::initializer_list<std::string_view> words) {
  return words.begin()[choice(args, name, words)];
}

}  // namespace backflow
