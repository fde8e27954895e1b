#include "cli/signals.h"

#include <array>
#include <csignal>

namespace backflow::cli {
namespace {

std::atomic<bool> must_stop = false;
std::atomic<int> received = 0;

constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};

void handle_by(void (*handler)(int)) {
  for (const int number : kStopSignals) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) continue;  // As under nohup.
    action.sa_handler = handler;
    action.sa_flags = SA_RESTART;
    ::sigaction(number, &action, nullptr);
  }
}

}  // namespace

StopSignals::StopSignals() : cancel_(must_stop) {
  handle_by([](int number) {
    received = number;
    must_stop = true;
  });
}

StopSignals::~StopSignals() { handle_by(SIG_DFL); }

void StopSignals::pass_on() {
  if (received != 0) std::raise(received);
}

}  // namespace backflow::cli
