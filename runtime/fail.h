// Raising errors, and the words that go into them.
#pragma once

#include <backflow/error.h>
#include <backflow/workspace.h>
#include <fmt/format.h>

#include <span>
#include <string>
#include <string_view>

namespace backflow {

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(format, fmt::make_format_args(args...));
}

/// In double quotes, with control characters escaped so that a name cannot drive a terminal.
std::string quote(std::string_view name);

/// ` Did you mean "x"?` for the nearest candidate, or nothing if none is near.
std::string did_you_mean(std::string_view word, std::span<const std::string> candidates);

/// "float32[2, 3]"
std::string describe(DType dtype, const Shape& shape);
inline std::string describe(const Tensor& tensor) { return describe(tensor.dtype(), tensor.shape()); }
/// As for a tensor, or "not set", "a tape" and so on.
std::string describe(const Blob& blob);

}  // namespace backflow
