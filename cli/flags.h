// The command line, parsed.
#pragma once

#include <backflow/train.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace backflow::cli {

/// A command line that makes no sense, whatever the files hold.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// BLOB=FILE
struct Feed {
  std::string blob;
  std::string file;
};

struct Flags {
  void (*command)(const Flags&) = nullptr;

  std::string model;
  std::string operator_type;
  std::string init;
  std::vector<std::string> archives;  ///< --inputs
  std::vector<Feed> inputs;           ///< --input
  std::vector<Feed> data;
  std::vector<Feed> test;
  std::vector<std::string> fetch;
  std::string out;
  bool json = false;
  bool reference = false;
  int order = 1;
  int64_t repeat = 1;
  int64_t steps = 100;
  TrainOptions training{.losses = {}};  ///< Every command takes its losses, wrt, seed and threads from here.
};

/// Returns nothing if it has printed the help or the version instead. Throws UsageError.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace backflow::cli
