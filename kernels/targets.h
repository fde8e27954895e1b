// The instruction sets that the kernels are compiled for: AVX-512, AVX2, NEON, and portable code as a last resort.
// Include this before any header of Highway.
#pragma once

// Highway's variants of these add nothing for floats, and each would be one more copy of every kernel. The bit after
// HWY_NEON is NEON without AES, which Highway 1.0.3 has no name for.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_NEON << 1 | HWY_EMU128 | HWY_SCALAR))
#endif

// Keeps four lanes in the portable code. Highway drops to one under g++ 12.2, for a fault in integer
// multiplication that these kernels do not use.
#define HWY_BROKEN_EMU128 0
