#include "runtime/bounds.h"

#include <unistd.h>

#include <algorithm>

#include "runtime/cgroups.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

thread_local const std::atomic<bool>* current_flag = &kNeverCancelled;

// The system promises more than it has, and kills the process that then touches it.
int64_t usable_memory() {
  const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  return std::min(installed, cgroup_memory_bytes().value_or(installed)) / 5 * 4;
}

std::atomic<int64_t>& setting(Limit which) {
  static std::array<std::atomic<int64_t>, kLimitNames.size()> settings{256, 1'000'000, int64_t{16} << 30,
                                                                       usable_memory(), 10'000'000};
  return settings.at(static_cast<size_t>(which));
}

}  // namespace

int64_t limit(Limit which) { return setting(which).load(std::memory_order_relaxed); }

void set_limit(Limit which, int64_t value) {
  if (value < 1) fail("a limit must be at least 1, not {}", value);
  constexpr int64_t kDeepest = 1024;  // What a stack of 8 MB holds, with room to spare.
  if (which == Limit::kNesting && value > kDeepest) fail("the limit on nesting can be at most {}", kDeepest);
  setting(which).store(value, std::memory_order_relaxed);
}

void fail_at_limit(Limit which, std::string_view what) {
  fail(Error::Kind::kLimit, "{}. The limit is {}; raise it with --limit {}=N, or set_limit().", what, limit(which),
       kLimitNames[static_cast<size_t>(which)]);
}

CancelWhen::CancelWhen(const std::atomic<bool>& flag) : previous_(std::exchange(current_flag, &flag)) {}
CancelWhen::~CancelWhen() { current_flag = previous_; }

const std::atomic<bool>& cancellation_flag() { return *current_flag; }

}  // namespace backflow
