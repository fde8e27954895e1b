// Every kind of recurrent stack, as a net with small random inputs.
#pragma once

#include "tests/support/nets.h"

namespace backflow::test {

enum class Feeding : uint8_t { kPadded, kWithLengths, kPackedSorted, kPacked };

struct Stack {
  static constexpr int64_t kSteps = 4, kWidth = 3, kHidden = 2;
  static constexpr double kDropout = 0.25;

  /// From x, lengths, the parameters, h0 and c0 to outputs().
  Net net(bool is_test = false) const;
  TensorMap inputs(int64_t batch) const;
  std::vector<std::string> parameters() const;
  std::vector<std::string> states() const;
  std::vector<std::string> outputs() const;
  bool is_elman() const { return cell == "tanh" || cell == "relu"; }
  bool is_packed() const { return feeding == Feeding::kPackedSorted || feeding == Feeding::kPacked; }
  std::string description() const;

  std::string cell;  ///< tanh, relu, LSTM or GRU
  int64_t layers = 1, directions = 1;
  Feeding feeding = Feeding::kPadded;
  bool has_state = false, batch_first = false, drops_out = false, has_bias = true;
};

std::vector<Stack> all_stacks();

}  // namespace backflow::test
