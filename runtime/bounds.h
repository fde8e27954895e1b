// Enforcing limits and cancellation.
#pragma once

#include <backflow/limits.h>

#include <array>
#include <string>
#include <string_view>

namespace backflow {

/// As `--limit` spells them, in the order of Limit.
inline constexpr std::array<std::string_view, 5> kLimitNames{"nesting", "function-nodes", "decompressed-bytes",
                                                             "memory-bytes", "loop-trips"};

/// Throws "WHAT. The limit is N; raise it with ...".
[[noreturn]] void fail_at_limit(Limit which, std::string_view what);

/// Every walk over a net recurses on the depth of its subnets, and on nothing else.
inline void check_depth(int64_t depth, std::string_view what = "subnets") {
  if (depth > limit(Limit::kNesting)) fail_at_limit(Limit::kNesting, std::string(what) + " are nested too deep");
}

/// For work that must not stop half way.
inline constinit const std::atomic<bool> kNeverCancelled{false};

/// This thread's flag, or kNeverCancelled.
const std::atomic<bool>& cancellation_flag();

inline void stop_if_cancelled(const std::atomic<bool>& flag = cancellation_flag()) {
  if (flag.load(std::memory_order_relaxed)) throw Cancelled();
}

/// For inner loops: looks at the flag only once in many turns.
class CancellationPoll {
 public:
  void operator()() const {
    if (++turns_ == 0) [[unlikely]]
      stop_if_cancelled();
  }

 private:
  mutable uint16_t turns_ = 0;
};

}  // namespace backflow
