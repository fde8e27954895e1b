#include "kernels/schedule.h"

#include <algorithm>

#include "runtime/fail.h"

namespace backflow::kernels {

void check_lengths(std::span<const int64_t> lengths, int64_t least, int64_t steps) {
  for (const int64_t length : lengths) {
    if (length < least) fail("a sequence has the length {}, but must have at least {}", length, least);
    if (length > steps) fail("a sequence has the length {}, but the data has only {} steps", length, steps);
  }
}

void check_batch_sizes(std::span<const int64_t> sizes, int64_t rows) {
  if (sizes.empty()) fail("batch_sizes is empty, but packed data holds at least one sequence");
  int64_t total = 0;
  for (size_t step = 0; step < sizes.size(); ++step) {
    if (sizes[step] < 1) fail("batch_sizes must be positive, but holds {}", sizes[step]);
    if (step > 0 && sizes[step] > sizes[step - 1]) {
      fail("batch_sizes must never rise, but {} follows {}", sizes[step], sizes[step - 1]);
    }
    if (__builtin_add_overflow(total, sizes[step], &total)) fail("the sum of batch_sizes is too large");
  }
  if (rows >= 0 && total != rows) fail("batch_sizes adds up to {}, but the packed data has {} rows", total, rows);
}

void Schedule::plan_padded(int64_t steps, std::span<const int64_t> lengths, bool reverse) {
  check_lengths(lengths, 0, steps);
  ranked_.resize(lengths.size());
  for (int64_t i = 0; i < batch(); ++i) ranked_[i] = {i, lengths[i]};
  std::sort(ranked_.begin(), ranked_.end(), [](const Ranked& a, const Ranked& b) {
    return a.length != b.length ? a.length > b.length : a.sequence < b.sequence;
  });
  padded_steps_ = steps;
  number_rows(false, reverse);
}

void Schedule::plan_packed(int64_t rows, std::span<const int64_t> batch_sizes, bool reverse) {
  check_batch_sizes(batch_sizes, rows);
  ranked_.resize(batch_sizes[0]);
  for (int64_t i = 0, length = std::ssize(batch_sizes); i < batch(); ++i) {
    while (batch_sizes[length - 1] <= i) --length;
    ranked_[i] = {i, length};
  }
  padded_steps_ = 0;
  number_rows(true, reverse);
}

void Schedule::number_rows(bool packed, bool reverse) {
  first_rows_.assign(steps() + 1, 0);
  for (int64_t step = 0, count = batch(); step < steps(); ++step) {
    while (length(count - 1) <= step) --count;
    first_rows_[step + 1] = first_rows_[step] + count;
  }
  places_.resize(first_rows_.back());
  in_place_ = true;
  for (int64_t step = 0; step < steps(); ++step) {
    for (int64_t rank = 0; rank < running(step); ++rank) {
      const int64_t time = reverse ? length(rank) - 1 - step : step;
      const int64_t place = packed ? row(time, rank) : time * batch() + sequence(rank);
      places_[row(step, rank)] = place;
      in_place_ &= place == row(step, rank);
    }
  }
}

}  // namespace backflow::kernels
