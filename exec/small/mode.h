#pragma once

#include <cstdint>

namespace backflow::small {

enum class Mode : uint8_t { kOff, kBytecode, kMachineCode };

/// How new plans run small work. At first it is what the environment's BACKFLOW_SMALL_TIER says, or else the quickest.
Mode mode();
/// For checks that compare the modes.
void set_mode(Mode wanted);

}  // namespace backflow::small
