// What the kernel tests share. Every test runs on each instruction set of the machine, with one thread and with two.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace backflow::test {

/// Calls `check` once for each instruction set and thread count.
void on_every_target(const std::function<void()>& check);

/// Floats that end at an inaccessible page, so that reading or writing beyond them is a fault.
class Floats : public std::span<float> {
 public:
  /// Filled with NaN, which shows any element that a kernel should write and does not.
  explicit Floats(int64_t count);
  explicit Floats(std::span<const float> values);
  Floats(const Floats& other) : Floats(std::span<const float>(other)) {}
  Floats& operator=(const Floats&) = delete;
  ~Floats();

  /// For a kernel to overwrite.
  [[nodiscard]] Floats copy() const { return *this; }

 private:
  char* mapping_;
  size_t mapped_;
};

/// Uniform between -1 and 1. The sequence starts afresh in each test.
Floats random_floats(int64_t count);
int64_t random_between(int64_t least, int64_t most);

/// Holds if each error is at most `tolerance * (1 + |expected|)`, and NaN and infinity are where they should be.
testing::AssertionResult close_to(std::span<const float> actual, const std::vector<double>& expected, double tolerance);

}  // namespace backflow::test
