#pragma once

#include <backflow/error.h>
#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

namespace backflow::test {

/// Holds if `action` throws an Error whose message has all of `words`.
inline testing::AssertionResult fails_with(const std::function<void()>& action,
                                           std::initializer_list<std::string_view> words) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "'" << word << "' is not in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace backflow::test
