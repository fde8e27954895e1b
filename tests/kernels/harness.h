// What the kernel tests share. Every test runs on each instruction set of the machine, with one thread and with two.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

namespace backflow::test {

/// Calls `check` once for each instruction set and thread count.
void on_every_target(const std::function<void()>& check);

/// Numbers that end at an inaccessible page, so that reading or writing beyond them is a fault.
template <class T>
class Reals : public std::span<T> {
 public:
  /// Filled with NaN, which shows any element that a kernel should write and does not.
  explicit Reals(int64_t count);
  explicit Reals(std::span<const T> values);
  Reals(const Reals& other) : Reals(std::span<const T>(other)) {}
  Reals& operator=(const Reals&) = delete;
  ~Reals();

  /// For a kernel to overwrite.
  [[nodiscard]] Reals copy() const { return *this; }

 private:
  char* mapping_;
  size_t mapped_;
};
using Floats = Reals<float>;

/// Uniform between -1 and 1, with all the digits of the type. The sequence starts afresh in each test.
template <class T = float>
Reals<T> random_floats(int64_t count);
int64_t random_between(int64_t least, int64_t most);

using BothFloats = testing::Types<float, double>;

/// As many units in the last place of a T as `tolerance` is of a float.
template <class T>
constexpr double in_precision_of(double tolerance) {
  return tolerance * std::numeric_limits<T>::epsilon() / std::numeric_limits<float>::epsilon();
}

/// Holds if each error is at most `tolerance * (1 + |expected|)`, and NaN and infinity are where they should be.
testing::AssertionResult close_to(std::span<const float> actual, const std::vector<double>& expected, double tolerance);
testing::AssertionResult close_to(std::span<const double> actual, const std::vector<double>& expected,
                                  double tolerance);

}  // namespace backflow::test
