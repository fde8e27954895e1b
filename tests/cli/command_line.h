// A fixture that runs the binary in a scratch folder.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdlib>

#include "runtime/file.h"
#include "tests/support/scratch.h"

namespace backflow::test {

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

inline testing::AssertionResult mentions(const std::string& text, std::string_view part) {
  return testing::AssertionResult(text.find(part) != std::string::npos) << text;
}

class CommandLine : public testing::Test {
 protected:
  Outcome shell(const std::string& command) const {
    const std::string line =
        "cd '" + scratch.path("") + "' && (" + command + ") >'" + logs_.path("out") + "' 2>'" + logs_.path("err") + "'";
    const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor): the shell is the user.
    return {WEXITSTATUS(status), read_file(logs_.path("out")), read_file(logs_.path("err"))};
  }

  Outcome backflow(const std::string& words) const { return shell("'" BACKFLOW_BINARY "' " + words); }

  std::string output_of(const std::string& words) const {
    const Outcome outcome = backflow(words);
    EXPECT_EQ(outcome.status, 0) << words << "\n" << outcome.err;
    return outcome.out;
  }

  Scratch scratch;

 private:
  Scratch logs_;
};

}  // namespace backflow::test
