#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <new>

#include "cli/commands.h"
#include "cli/outputs.h"
#include "cli/profiling.h"
#include "runtime/bounds.h"
#include "runtime/file.h"
#include "runtime/parallel.h"

namespace backflow::cli {
namespace {

constexpr std::array kCommands{&kRunCommand,     &kGradCommand,  &kExportCommand, &kTrainCommand, &kEvalCommand,
                               &kPredictCommand, &kBenchCommand, &kCheckCommand,  &kShowCommand,  &kOpsCommand};

void read_limit(const std::string& word) {
  const size_t equals = word.find('=');
  const auto name = std::find(kLimitNames.begin(), kLimitNames.end(), word.substr(0, equals));
  int64_t value = 0;
  if (name == kLimitNames.end() || !parse_number(word.substr(equals + 1), value) || value < 1) {
    throw UsageError("NAME=N, with N from 1 and NAME one of " + join({kLimitNames.begin(), kLimitNames.end()}, ", "));
  }
  set_limit(static_cast<Limit>(name - kLimitNames.begin()), value);
}

// Otherwise the next file to be opened would take the place of a closed one, and messages would be written into it.
// Opened for reading, they still refuse all writes.
void occupy_standard_descriptors() {
  int spare = ::open("/dev/null", O_RDONLY);
  while (spare >= 0 && spare <= STDERR_FILENO) spare = ::open("/dev/null", O_RDONLY);
  if (spare >= 0) ::close(spare);
}

void obey(int argc, const char* const* argv) {
  Flags flags;
  Profiling profiling;
  std::vector<Syntax> syntaxes;
  for (const Command* command : kCommands) {
    Syntax& syntax = syntaxes.emplace_back(Syntax{command->name, command->summary});
    command->declare(syntax, flags);
    profiling.declare(syntax);
    syntax.repeated("--limit", "NAME=N", "Change a limit, such as loop-trips or memory-bytes", read_limit);
    syntax.once("--threads", "N", "Use at most N threads (default: one for each core, within any CPU quota)",
                whole_number(flags.training.threads, 1));
  }
  if (const std::optional<size_t> chosen = parse(argc, argv, syntaxes)) {
    refuse_replacing_inputs(kCommands[*chosen]->name, flags, profiling.trace_file);
    const ThreadLimit limit(flags.training.threads);
    profiling.around([&] { kCommands[*chosen]->run(flags); });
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
