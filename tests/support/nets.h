// Running nets in tests, and holding them against finite differences and the reference interpreter.
#pragma once

#include <backflow/gradient.h>
#include <backflow/program.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace backflow::test {

/// float32, uniform, and the same for the same arguments.
Tensor random_tensor(const Shape& shape, unsigned seed, double low = -1, double high = 1);
inline Tensor floats(const Shape& shape, const std::vector<float>& values) { return Tensor::from(shape, values); }
inline Tensor ints(const std::vector<int64_t>& values) { return Tensor::from({std::ssize(values)}, values); }

/// The fetched blobs after a run of the reference interpreter, or of a compiled plan.
TensorMap interpreted(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch);
TensorMap compiled(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch);

/// The same type and shape, and elements within `tolerance * (1 + |expected|)`. NaN matches NaN.
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5);

/// In each mode of the small tier, the plan gives what the interpreter gives, on a first run and on a second.
testing::AssertionResult plan_agrees(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch,
                                     double tolerance = 1e-5);

/// Derivatives up to `order` agree with finite differences, and the plan's first gradients with the interpreter's.
testing::AssertionResult gradients_hold(const Net& net, const TensorMap& inputs, const GradientOptions& options,
                                        int order = 3, double tolerance = 1e-4);

}  // namespace backflow::test
