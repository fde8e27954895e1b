// Raising errors, and the words that go into them.
#pragma once

#include <backflow/error.h>
#include <backflow/workspace.h>
#include <fmt/format.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace backflow {

[[noreturn]] void throw_error(Error::Kind kind, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail(Error::Kind kind, fmt::format_string<Args...> format, Args&&... args) {
#if FMT_VERSION >= 100000
  throw_error(kind, format.get(), fmt::make_format_args(args...));
#else
  throw_error(kind, format, fmt::make_format_args(args...));
#endif
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  fail(Error::Kind::kInvalid, format, std::forward<Args>(args)...);
}

/// Throws the same fault with another message, and perhaps one more place around those that it has.
[[noreturn]] void fail_again(const Error& error, const std::string& message, std::optional<Error::Place> place = {});

/// The same, for a message that says more around error.what().
template <class... Args>
[[noreturn]] void fail(const Error& error, fmt::format_string<Args...> format, Args&&... args) {
  fail_again(error, fmt::format(format, std::forward<Args>(args)...));
}

/// A fault in `action` gains the file as its place, unless the path is empty.
template <class Action>
decltype(auto) in_file(const std::string& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    if (path.empty()) throw;
    fail_again(error, path + ": " + error.what(), Error::Place{.file = path});
  }
}

/// In double quotes, with control characters escaped so that a name cannot drive a terminal.
std::string quote(std::string_view name);

/// A name for a terminal: as it is, unless it needs quotes.
std::string printable(std::string_view name);

/// ` Did you mean "x"?` for the nearest candidate, or nothing if none is near.
std::string did_you_mean(std::string_view word, std::span<const std::string> candidates);

/// "float32[2, 3]"
std::string describe(DType dtype, const Shape& shape);
inline std::string describe(const Tensor& tensor) { return describe(tensor.dtype(), tensor.shape()); }
/// As for a tensor, or "not set", "a tape" and so on.
std::string describe(const Blob& blob);

}  // namespace backflow
