#include "cli/signals.h"

#include <csignal>
#include <initializer_list>

namespace backflow::cli {
namespace {

std::atomic<bool> must_stop = false;
std::atomic<int> received = 0;

void handle_by(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM}) ::sigaction(number, &action, nullptr);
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
