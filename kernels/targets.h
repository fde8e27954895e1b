// The instruction sets that the kernels are compiled for: AVX-512, AVX2, NEON, and portable code as a last resort.
// Include this before any header of Highway.
#pragma once

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

// Keeps four lanes in the portable code. Highway drops to one under g++ 12.2, for a fault in integer
// multiplication that these kernels do not use.
#define HWY_BROKEN_EMU128 0
