// The flags of a command as plain data, and the parser that fills them in.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace backflow::cli {

/// A command line that makes no sense, whatever the files hold.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Takes the word after a flag. It throws UsageError to say what the word must be.
using Reader = std::function<void(const std::string&)>;

struct Option {
  enum class Kind : uint8_t { kOnce, kRepeated, kToggle };

  Kind kind;
  std::string name;   ///< "--out", or "MODEL" for a word without a flag.
  std::string value;  ///< What the help calls the word.
  std::string help;
  Reader read;
  bool is_required = false;
};

struct Syntax {
  Option& once(std::string flag, std::string value, std::string help, Reader read);
  Option& repeated(std::string flag, const std::string& value, std::string help, Reader read);
  void toggle(std::string flag, std::string help, bool& target);

  std::string name;
  std::string summary;
  std::deque<Option> options;
  std::vector<std::function<void()>> afterwards;  ///< For flags that depend on each other.
};

/// Returns the index of the command, or nothing if it has printed the help or the version. Throws UsageError.
std::optional<size_t> parse(int argc, const char* const* argv, std::span<const Syntax> commands);

}  // namespace backflow::cli
