// Holds attention that is written as a traced function against the reference interpreter.
#pragma once

#include <backflow/gradient.h>
#include <backflow/trace.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/support/nets.h"

namespace backflow::test {

/// A net, what it is fed, and what is fetched from it.
struct Trial {
  /// The net of a function, whose result is "y". Its inputs are named as in `fed`.
  Trial(const std::function<Array(const NamedArrays&)>& function, TensorMap fed);
  Trial(Net whole, TensorMap fed) : net(std::move(whole)), inputs(std::move(fed)) {}

  /// Also fetches these gradients of "y". Its seed is the input "dy", which is random unless it is there already.
  Trial with_gradients(const std::vector<std::string>& wrt = {"q", "k", "v"}) const;

  /// The kernels that the plan runs, sorted, but for reshapes. Each is followed by a space.
  std::string kernels() const;
  /// Whether the plan runs each of the fused steps that it should, and no softmax.
  testing::AssertionResult is_fused() const;
  /// On the best instruction set, or on each with one thread and with two.
  testing::AssertionResult agrees(double tolerance = 1e-5) const;
  void expect_fused_and_right_everywhere(double tolerance = 1e-5) const;

  Net net;
  TensorMap inputs;
  std::vector<std::string> fetch{"y"};
};

/// Random q, k and v for a batch of heads.
TensorMap heads_of(const Shape& batch, int64_t queries, int64_t keys, int64_t width, int64_t value_width);

/// A tensor of shape [..., queries, keys], from `element(index of the matrix, query, key)`.
Tensor mask_of(const Shape& shape, const std::function<double(int64_t, int64_t, int64_t)>& element);

Array last_two_swapped(const Array& x);
/// `fill` in the place of NaN, as exporters write it.
Array guarded_by(const Array& weights, const Array& fill);
inline Array guarded(const Array& weights) { return guarded_by(weights, 0); }

}  // namespace backflow::test
