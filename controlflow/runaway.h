// Telling an endless loop from a long one, before its tape has filled the memory.
#pragma once

#include <backflow/error.h>
#include <backflow/net.h>

#include <functional>
#include <utility>

namespace backflow {

/// Watches one run of a loop, on the thread that makes it.
class RunawayWatch {
 public:
  RunawayWatch();

  /// True once: when the loop has taken so much memory that it is time to look_ahead().
  bool has_grown() { return taken_ > alarm_ && std::exchange(alarm_, INT64_MAX) != INT64_MAX; }

  /// Goes on from the start of `trip`'s body without keeping a tape, and throws if the loop would not end before the
  /// limit on memory or on trips. `go_round` runs that trip's body and the next test, and says whether there is
  /// another. `forget` puts back the tapes as they were at the start. Afterwards the caller restores all the rest.
  void look_ahead(const Operator& op, int64_t trip, const std::function<bool(int64_t)>& go_round,
                  const std::function<void()>& forget) const;

  /// Throws a fault of the loop's head (0) or body (1) with its place.
  [[noreturn]] void blame(const Operator& op, size_t subnet, int64_t trip, const Error& error) const;

 private:
  const int64_t& taken_;
  const int64_t start_;
  int64_t alarm_;
};

}  // namespace backflow
