// Runs the scalar form one instruction at a time. It says what each means, for the builder and for machine code.
#pragma once

#include "scalar/frame.h"

namespace backflow::scalar {

/// The result of a pure instruction, other than kAddress, on these operands.
Cell evaluate(const Instruction& instruction, const std::array<Cell, 4>& operands);

class Bytecode {
 public:
  Bytecode() = default;
  /// Of finished code.
  explicit Bytecode(const Code& code);

  /// Returns 0, or the site at which it stopped.
  int run(Header* frame) const;

 private:
  // Cells stand in the place of registers, and jumps have their distance in `immediate`.
  std::vector<Instruction> instructions_;
};

}  // namespace backflow::scalar
