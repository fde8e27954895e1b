// Stands in for x86.cc on other processors, and where Xbyak is missing.
#include "scalar/machine_code.h"

namespace backflow::scalar {

bool has_back_end() { return false; }

MachineCode assemble(std::span<const Code> /*pieces*/) { return {}; }

}  // namespace backflow::scalar
