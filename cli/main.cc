#include <csignal>
#include <cstdio>
#include <new>

#include "cli/flags.h"
#include "runtime/file.h"
#include "runtime/parallel.h"

int main(int argc, char** argv) {
  using namespace backflow;
  constexpr int kFault = 1;
  constexpr int kWrongUsage = 2;
  // A write past the limit on file size then fails like any other, and its temporary file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    if (const std::optional<cli::Flags> flags = cli::parse_flags(argc, argv)) {
      const ThreadLimit limit(flags->training.threads);
      flags->command(*flags);
    }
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
