#pragma once

#include <backflow/trace.h>

#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {

inline Array doubles(const std::vector<double>& values) { return as_tensor(values); }
inline Array scalar(double value) { return Tensor::scalar(value); }

/// The elements, whatever their type and shape.
inline testing::AssertionResult holds(const Array& x, const std::vector<double>& expected, double tolerance = 1e-6) {
  const Tensor& tensor = x.tensor();
  return is_close(tensor.cast(DType::kFloat64).reshaped({tensor.size()}), doubles(expected).tensor(), tolerance);
}

/// One type for many functions, so that the templates are compiled once.
using Unary = std::function<Array(const Array&)>;
inline Unary derivative(Unary f) { return grad(std::move(f)); }
using Binary = std::function<Array(const Array&, const Array&)>;

struct Fault {
  std::function<void()> action;
  std::string_view words;
};

inline void expect_faults(const std::vector<Fault>& faults) {
  for (const auto& [action, words] : faults) EXPECT_TRUE(fails_with(action, {words})) << words;
}

}  // namespace backflow::test
