// What the commands write to standard error.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <string>
#include <string_view>

#include "runtime/fail.h"

namespace backflow::cli {

/// Drops what cannot be written: a closed pipe or a full disk there is no reason to lose a run.
template <class... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  const std::string text = fmt::format(format, std::forward<Args>(args)...);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

inline void warn(std::string_view message) { say("backflow: warning: {}\n", message); }

}  // namespace backflow::cli
