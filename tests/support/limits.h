#pragma once

#include <backflow/limits.h>

namespace backflow::test {

/// Sets a limit until the end of a test.
class WithLimit {
 public:
  WithLimit(Limit which, int64_t value) : which_(which), before_(limit(which)) { set_limit(which, value); }
  WithLimit(const WithLimit&) = delete;
  WithLimit& operator=(const WithLimit&) = delete;
  ~WithLimit() { set_limit(which_, before_); }

 private:
  Limit which_;
  int64_t before_;
};

}  // namespace backflow::test
