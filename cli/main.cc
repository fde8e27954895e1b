#include <backflow/limits.h>
#include <backflow/program.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <new>

#include "cli/commands.h"
#include "cli/messages.h"
#include "cli/outputs.h"
#include "runtime/file.h"
#include "runtime/parallel.h"

namespace backflow::cli {
namespace {

constexpr std::array kCommands{&kRunCommand,     &kGradCommand,  &kExportCommand, &kTrainCommand, &kEvalCommand,
                               &kPredictCommand, &kBenchCommand, &kCheckCommand,  &kShowCommand,  &kOpsCommand};

// In the order of Limit.
constexpr std::array<std::string_view, 5> kLimitWords{"nesting", "function-nodes", "decompressed-bytes", "memory-bytes",
                                                      "loop-trips"};

void read_limit(const std::string& word) {
  const size_t equals = word.find('=');
  const auto name = std::find(kLimitWords.begin(), kLimitWords.end(), word.substr(0, equals));
  int64_t value = 0;
  if (name == kLimitWords.end() || !parse_number(word.substr(equals + 1), value) || value < 1) {
    throw UsageError("NAME=N, with N from 1 and NAME one of " + join({kLimitWords.begin(), kLimitWords.end()}, ", "));
  }
  set_limit(static_cast<Limit>(name - kLimitWords.begin()), value);
}

// Otherwise the next file to be opened would take the place of a closed one, and messages would be written into it.
// Opened for reading, they still refuse all writes.
void occupy_standard_descriptors() {
  int spare = ::open("/dev/null", O_RDONLY);
  while (spare >= 0 && spare <= STDERR_FILENO) spare = ::open("/dev/null", O_RDONLY);
  if (spare >= 0) ::close(spare);
}

void run_profiled(const Command& command, const Flags& flags) {
  if (!flags.trace.empty()) check_writable(flags.trace);
  const ProgramProfile profile;
  command.run(flags);
  if (flags.profile) {
    const std::string tables = profile.text();
    say("{}", tables.empty() ? "backflow: no compiled program ran, so there is no profile\n" : tables);
  }
  if (!flags.trace.empty()) profile.save_trace(flags.trace);
}

void obey(int argc, const char* const* argv) {
  Flags flags;
  std::vector<Syntax> syntaxes;
  for (const Command* command : kCommands) {
    Syntax& syntax = syntaxes.emplace_back(Syntax{command->name, command->summary});
    command->declare(syntax, flags);
    syntax.toggle("--profile", "Print where the time went, by scope and by operator", flags.profile);
    syntax.once("--trace", "FILE", "Write the first steps as a .json trace that Perfetto opens",
                file_ending_in(flags.trace, {".json"}));
    syntax.repeated("--limit", "NAME=N", "Change a limit, such as loop-trips or memory-bytes", read_limit);
    syntax.once("--threads", "N", "Use at most N threads (default: one for each core, within any CPU quota)",
                whole_number(flags.training.threads, 1));
  }
  if (const std::optional<size_t> chosen = parse(argc, argv, syntaxes)) {
    const Command& command = *kCommands[*chosen];
    refuse_replacing_inputs(command.name, flags);
    const ThreadLimit limit(flags.training.threads);
    flags.profile || !flags.trace.empty() ? run_profiled(command, flags) : command.run(flags);
  }
}

}  // namespace
}  // namespace backflow::cli

int main(int argc, char** argv) {
  using namespace backflow;
  constexpr int kFault = 1;
  constexpr int kWrongUsage = 2;
  // A write past the limit on file size then fails like any other, and its temporary file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  cli::occupy_standard_descriptors();
  try {
    cli::obey(argc, argv);
    if (std::fflush(stdout) != 0) fail_on_file("standard output", "write");
    return 0;
  } catch (const cli::UsageError& error) {
    std::fprintf(stderr,
                 "backflow: %s\n`backflow --help` lists the commands, and `backflow COMMAND --help` their flags.\n",
                 error.what());
    return kWrongUsage;
  } catch (const std::bad_alloc&) {
    std::fputs("backflow: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "backflow: %s\n", error.what());
  }
  return kFault;
}
