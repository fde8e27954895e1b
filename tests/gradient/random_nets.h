// Random nested programs, and a shrinker for those that fail.
#pragma once

#include <backflow/gradient.h>

#include <functional>

namespace backflow::test {

struct RandomProgram {
  Net net;
  TensorMap inputs;
  GradientOptions options;  ///< May name blobs that the net does not mention.
};

/// The same on every machine for the same seed.
RandomProgram random_program(unsigned seed);

/// Drops operators, and replaces an operator by one of its subnets, for as long as `fails` holds.
Net shrink(Net net, const std::function<bool(const Net&)>& fails);

}  // namespace backflow::test
