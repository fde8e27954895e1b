#include "controlflow/runaway.h"

#include <algorithm>

#include "controlflow/faults.h"
#include "runtime/bounds.h"
#include "runtime/buffer_pool.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// A loop that takes less pays nothing. One that takes more runs the rest of its trips twice.
int64_t worrying_bytes() { return std::min(limit(Limit::kMemoryBytes) / 8, int64_t{1} << 30); }

}  // namespace

RunawayWatch::RunawayWatch() : taken_(bytes_taken_by_thread()), start_(taken_), alarm_(start_ + worrying_bytes()) {}

void RunawayWatch::look_ahead(const Operator& op, int64_t trip, const std::function<bool(int64_t)>& go_round,
                              const std::function<void()>& forget) const {
  int64_t room = limit(Limit::kMemoryBytes) - bytes_held();
  for (int64_t level = taken_; go_round(trip);) {
    if (++trip >= limit(Limit::kLoopTrips)) fail_endless(op);
    if (taken_ - level < worrying_bytes() / 16) continue;
    // What goes back to the system now is what the tapes alone would have held on to.
    const BufferPool::Use no_pool(nullptr);
    const int64_t before = taken_;
    forget();
    level = taken_;
    room -= before - level;
    if (room < 0) fail_endless(op, trip);
  }
}

void RunawayWatch::blame(const Operator& op, size_t subnet, int64_t trip, const Error& error) const {
  const bool is_greedy = trip > 1 && taken_ - start_ > limit(Limit::kMemoryBytes) / 4;
  fail_inside(op, subnet, error, trip, is_greedy ? ", of a loop that keeps growing and may be endless" : "");
}

}  // namespace backflow
