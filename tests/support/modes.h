// Running one net in each mode of the small tier, and comparing the results bit by bit.
#pragma once

#include <backflow/program.h>

#include <array>
#include <string>
#include <vector>

#include "exec/small/mode.h"

namespace backflow::test {

using small::Mode;
inline constexpr std::array kModes{Mode::kOff, Mode::kBytecode, Mode::kMachineCode};
std::string name_of(Mode mode);

/// For the plans that are made while it lives.
class WithMode {
 public:
  explicit WithMode(Mode mode) { small::set_mode(mode); }
  WithMode(const WithMode&) = delete;
  WithMode& operator=(const WithMode&) = delete;
  ~WithMode() { small::set_mode(previous_); }

 private:
  Mode previous_ = small::mode();
};

struct Outcome {
  TensorMap tensors;
  std::string error;  ///< Empty if the run ended.
};

Outcome outcome_in(Mode mode, const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch);
Outcome outcome_interpreted(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch);

/// Empty if they have the same error, or the same bits. Any NaN is like any other.
std::string difference(const Outcome& actual, const Outcome& expected);

}  // namespace backflow::test
