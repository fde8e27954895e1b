// Random loops and branches over a few numbers of every type, on which the small tier must match the interpreter
// exactly: in NaNs, infinities and the signs of zeros too.
#pragma once

#include <backflow/net.h>

#include <functional>
#include <string>

namespace backflow::test {

/// Gives a number below its argument.
using Chooser = std::function<size_t(size_t)>;

/// Its initializers are its inputs.
Net scalar_program(const Chooser& below);

/// How machine code, bytecode and the interpreter disagree on the program or on its first two derivatives, or nothing.
std::string disagreement(const Net& program);

}  // namespace backflow::test
