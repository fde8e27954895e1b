#include "train/finite_guard.h"

#include <backflow/limits.h>

#include "runtime/fail.h"

namespace backflow {

void FiniteGuard::allow(Replay replay) {
  replay_ = std::move(replay);
  keep_copy();
}

void FiniteGuard::after_step() {
  if (!replay_.take || progress_.seconds < next_copy_) return;
  check();
  keep_copy();
}

void FiniteGuard::keep_copy() {
  constexpr double kMostBytes = 32e6;       // A larger model needs the memory more.
  constexpr double kBytesPerSecond = 20e6;  // About a hundredth of what checking and copying could do.
  copy_ = state_.changing();
  double bytes = 0;
  for (const auto& [name, tensor] : copy_) bytes += static_cast<double>(tensor.byte_size());
  if (bytes > kMostBytes) copy_.clear();
  copy_step_ = progress_.step;
  next_copy_ = progress_.seconds + 1 + bytes / kBytesPerSecond;
}

void FiniteGuard::check() {
  const std::optional<std::string> spoilt = state_.spoilt_blob(state_.changing());
  if (!spoilt) return;
  const std::string fault = fmt::format("{} is no longer finite after step {}", quote(*spoilt), progress_.step);
  try {
    if (!copy_.empty()) blame_spoiling_step(*spoilt);
  } catch (const Cancelled&) {
    fail(Error::Kind::kNotFinite, "{}, and the search for the cause was cancelled", fault);
  }
  fail(Error::Kind::kNotFinite, "{}. Try a lower rate, or clipping.", fault);
}

// Bisects the steps since the copy.
void FiniteGuard::blame_spoiling_step(std::string spoilt) {
  int64_t bad = progress_.step;
  while (bad - copy_step_ > 1) {
    const int64_t middle = copy_step_ + (bad - copy_step_) / 2;
    state_.set_changing(copy_);
    for (int64_t step = copy_step_; step < middle; ++step) replay_.take(step);
    TensorMap tensors = state_.changing();
    if (const std::optional<std::string> earlier = state_.spoilt_blob(tensors)) {
      spoilt = *earlier;
      bad = middle;
    } else {
      copy_ = std::move(tensors);
      copy_step_ = middle;
    }
  }
  state_.set_changing(copy_);
  replay_.blame(copy_step_, fmt::format("{} would not be finite after step {}", quote(spoilt), bad));
}

}  // namespace backflow
